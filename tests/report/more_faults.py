"""A second set of faults, written from the list of causes. No rule was made to fit one of them."""

import torch

from report.faults import any_bits, any_row, arrive, fault
from report.server import HEADS, SIZE


@fault("hardware")
def a_stuck_bit_that_outlasts_a_recompute(server, request, other, random):
    row, (bit,) = any_row(server, request, random), any_bits(server, random, 1)
    server.flip(*row, bit)
    server.judge(server.audit(request), request)
    server.flip(*row, bit)


@fault("hardware", says="hardware or hardware+unknown or unknown")
def single_bits_in_three_rows_at_once(server, request, other, random):
    for _ in range(3):
        server.flip(*any_row(server, request, random), *any_bits(server, random, 1))


@fault("hardware", says="write")
def a_dead_memory_row_reads_as_zeros(server, request, other, random):
    """The report is wrong here: it takes zeros for software's work."""
    key, page, _ = any_row(server, request, random)
    server.cache[key][page] = 0


@fault("transport", says="transport or unknown")
def one_head_never_arrives(server, request, other, random):
    head = random.randrange(HEADS)

    def spoil(pages):
        for view in server.cache.values():
            view[pages, :, head] = 0

    arrive(server, request, random, spoil)


@fault("transport")
def layers_arrive_one_further_on(server, request, other, random):
    def spoil(pages):
        for layer, half in reversed(list(server.cache)[2:]):
            server.cache[layer, half][pages] = server.cache[layer - 1, half][pages]

    arrive(server, request, random, spoil)


@fault("transport", says="unknown")
def the_end_of_a_transfer_is_cut_off(server, request, other, random):
    lost = list(server.cache)[random.randrange(1, 2 * server.layers) :]
    arrive(server, request, random, lambda pages: server.scribble(pages[-1], lost))


@fault("write", says="unknown")
def a_kernel_writes_past_its_page_in_one_layer(server, request, other, random):
    key, page, _ = any_row(server, request, random)
    server.scribble((page, slice(random.randrange(1, SIZE))), [key])


@fault("write", says="unknown")
def a_late_write_to_one_layer_before_an_offload(server, request, other, random):
    key, page, _ = any_row(server, request, random)
    server.scribble(page, [key])
    arrive(server, request, random, lambda _: None, ["offloaded"])


@fault("write", says="unknown")
def one_copy_of_several_is_skipped(server, request, other, random):
    def carry(source, target):
        server.scribble(target)
        kept = random.sample(range(len(source)), len(source) - 1)
        server.copy([source[each] for each in kept], [target[each] for each in kept])

    server.move(request, random.choice(["copied", "offloaded"]), carry)


@fault("tables")
def two_entries_change_places(server, request, other, random):
    first, second = random.sample(range(3), 2)
    request.pages[first], request.pages[second] = request.pages[second], request.pages[first]


@fault("tables")
def a_page_is_given_to_a_second_request(server, request, other, random):
    server.start("next", SIZE, [random.choice(request.pages[:3]), *server.allocate(4)])


@fault("model")
def a_scale_overflows_the_values_of_one_layer(server, request, other, random):
    forward, values = server._forward, server.cache[random.randrange(server.layers), "v"]

    def overflow(request, pages, offsets):
        forward(request, pages, offsets)
        values[pages[-1], offsets[-1], 0, 0] = torch.inf

    server._forward = overflow
