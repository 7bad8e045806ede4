"""Faults of each cause. Each takes a server, a request of three full pages, another, and random numbers."""

import torch

from report.server import HEADS, SIZE

FAULTS = {}
"""By name: the true cause, what the report may say, and the fault."""


def fault(cause, says=None):
    def register(inject):
        FAULTS[inject.__name__.replace("_", " ")] = cause, says or cause, inject
        return inject

    return register


def any_row(server, request, random):
    return random.choice(list(server.cache)), random.choice(request.pages[:3]), random.randrange(SIZE)


def any_bits(server, random, count):
    return random.sample(range(8 * server.cache[0, "k"][0, 0].nbytes), count)


def some_layers(server, random):
    layers = random.sample(range(server.layers), random.randrange(1, server.layers))
    return [(layer, half) for layer in layers for half in "kv"]


def arrive(server, request, random, spoil, origins=("copied", "offloaded", "transferred")):
    def carry(source, target):
        server.copy(source, target)
        spoil(target)

    server.move(request, random.choice(origins), carry)


@fault("hardware")
def one_bit(server, request, other, random):
    server.flip(*any_row(server, request, random), *any_bits(server, random, 1))


@fault("hardware")
def one_bit_in_a_page_that_has_just_come(server, request, other, random):
    arrive(server, request, random, lambda _: one_bit(server, request, other, random))


@fault("hardware")
def several_bits_twice_at_one_address(server, request, other, random):
    row = any_row(server, request, random)
    for _ in range(2):
        for bit in any_bits(server, random, random.randrange(2, 9)):
            server.flip(*row, bit)
        server.judge(server.audit(request), request)
        server.scribble(row[1:])  # under `log`, nothing has recomputed it
        request.cached = 0
        server.judge(server.step(request), request)


@fault("transport")
def layers_left_out(server, request, other, random):
    arrive(server, request, random, lambda pages: server.scribble(pages, some_layers(server, random)))


@fault("transport")
def layers_left_zero(server, request, other, random):
    def spoil(pages):
        for key in some_layers(server, random):
            server.cache[key][pages] = 0

    arrive(server, request, random, spoil)


@fault("transport", says="transport or unknown")
def heads_in_another_order(server, request, other, random):
    def spoil(pages):
        for view in server.cache.values():
            view[pages] = view[pages][:, :, [*range(1, HEADS), 0]]

    arrive(server, request, random, spoil)


@fault("transport", says="transport or unknown")
def keys_and_values_swapped(server, request, other, random):
    def spoil(pages):
        for layer in range(server.layers):
            keys, values = server.cache[layer, "k"], server.cache[layer, "v"]
            keys[pages], values[pages] = values[pages], keys[pages]

    arrive(server, request, random, spoil)


@fault("write")
def a_slot_gets_the_bytes_of_another(server, request, other, random):
    (_, *target), (_, *source) = any_row(server, request, random), any_row(server, other, random)
    for key in some_layers(server, random):
        server.cache[key][tuple(target)] = server.cache[key][tuple(source)]


@fault("write")
def a_page_gets_the_bytes_of_another(server, request, other, random):
    server.copy(random.choice(other.pages[:3]), random.choice(request.pages[:3]))


@fault("write")
def a_late_write_of_the_last_owner(server, request, other, random):
    server.scribble(any_row(server, request, random)[1:])


@fault("write")
def a_live_page_is_zeroed(server, request, other, random):
    page = random.choice(request.pages[:3])
    for key in some_layers(server, random):
        server.cache[key][page] = 0


@fault("write")
def a_stray_write_some_steps_after_a_transfer(server, request, other, random):
    arrive(server, request, random, lambda _: None)
    assert server.decode(request)
    server.scribble(random.choice(request.pages[:3]))


@fault("write")
def a_skipped_copy_to_empty_pages(server, request, other, random):
    server.move(request, random.choice(["copied", "offloaded"]), lambda source, target: None)


@fault("write")
def a_skipped_store(server, request, other, random):
    server.stores = False
    server.start("next", pages=other.pages)
    server.stores = True


@fault("tables")
def an_entry_of_another_request(server, request, other, random):
    request.pages[random.randrange(3)] = random.choice(other.pages[:3])


@fault("tables")
def an_entry_that_is_zero_or_wild(server, request, other, random):
    request.pages[random.randrange(3)] = random.choice([0, -7, 10**6])


@fault("tables")
def a_hit_on_other_tokens(server, request, other, random):
    request.tokens[random.randrange(request.cached)] = 7


@fault("tables")
def a_hit_across_tenants(server, request, other, random):
    request.identity = 1


@fault("model")
def overflow_from_one_layer_on(server, request, other, random):
    server.overflows_from = random.randrange(server.layers)


# Where the evidence cannot decide.


@fault("hardware", says="unknown")
def several_bits_once(server, request, other, random):
    row = any_row(server, request, random)
    for bit in any_bits(server, random, random.randrange(2, 9)):
        server.flip(*row, bit)


@fault("hardware", says="unknown")
def one_bit_in_a_page_that_is_reused_before_the_report(server, request, other, random):
    one_bit(server, request, other, random)
    check = server.audit(request)
    server.supervisor.forget(request.name)
    request.name, request.cached = "next", 0
    request.tokens = [token + 1000 for token in request.tokens]
    later = server.step(request)
    server.judge(check, request)
    server.judge(later, request)


@fault("write", says="unknown")
def an_overrun_that_leaves_nan_in_one_row(server, request, other, random):
    key, *place = any_row(server, request, random)
    server.cache[key][tuple(place)] = torch.nan


@fault("write", says="unknown")
def a_skipped_copy_to_used_pages(server, request, other, random):
    server.move(request, random.choice(["copied", "offloaded"]), lambda _, target: server.scribble(target))


@fault("write", says="unknown")
def a_page_overwritten_before_it_was_offloaded_and_freed(server, request, other, random):
    pages = request.pages[:3]
    server.scribble(random.choice(pages))
    arrive(server, request, random, lambda _: server.scribble(pages), ["offloaded"])
