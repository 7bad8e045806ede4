"""The record format and the rules of verify and write in plain Python. It shares nothing with the package."""

import torch

MASK = 2**64 - 1
CHAIN, POSITION, KV, WRITE_TOKEN, WRITE_POSITION, TOKEN, OUT_OF_RANGE = 1, 2, 4, 8, 16, 32, 64


def signed(word):
    word &= MASK
    return word - 2**64 if word >> 63 else word


def mix(x):
    x &= MASK
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 & MASK
    x = (x ^ x >> 27) * 0x94D049BB133111EB & MASK
    return x ^ x >> 31


def anchor(identity=0):
    return mix(0xC0FFEE1234567890 ^ identity)


def link(token, position, prev, _kv=None):
    return mix(mix(mix(prev) ^ token) ^ position)


def fold(words):
    accumulator = 0
    for word in words:
        accumulator = mix(accumulator ^ word)
    return accumulator


def digest(data):
    data += bytes(-len(data) % 16)
    return fold(int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))


def tensor_digest(data):
    words = (int.from_bytes(data[at : at + 8], "little") for at in range(0, len(data), 8))
    return sum(mix(word ^ nth * 0x9E3779B97F4A7C15) for nth, word in enumerate(words, 1)) & MASK


def logical_bytes(tensor):
    """Its elements in row-major order, whatever its strides."""
    packed = torch.empty(tensor.numel(), dtype=tensor.dtype)
    packed.view(tensor.shape).copy_(tensor)
    return packed.view(torch.uint8).numpy().tobytes()


class Canary:
    """A copy of a VerifyOrWriteContext's state, as lists."""

    def __init__(self, context):
        self.records = context.canary_buf[:, :32].cpu().contiguous().view(torch.int64).tolist()
        self.tag = int(context.kernel_kind)
        self.mode = int(context.real_kv_hash_mode)
        self.assert_chain = bool(context.enable_chain_position_assert.item())
        self.slots_run = context.slot_run_counter.item()
        self.kernels_run = context.kernel_run_counter.item()
        self.rows = []
        self.sources = [
            (source, [logical_bytes(row) for row in source.tensor.cpu()])
            for source in (context.real_kv_sources if self.mode else ())
        ]

    def kv(self, slot):
        """None if a source does not hold the slot."""
        digests = []
        for source, rows in self.sources:
            row, offset = divmod(slot, source.page_size)
            if row >= len(rows):
                return None
            length = min(source.read_bytes, 16) if self.mode == 1 else source.read_bytes
            digests.append(digest(rows[row][offset * source.num_bytes_per_token :][:length]))
        return signed(fold(digests))

    def report(self, *columns):
        if columns[-1]:
            self.rows.append([self.tag, *map(signed, columns)])

    def verify(self, entries, check_tokens):
        """Each entry is (slot, expected token, expected position, previous slot)."""
        self.kernels_run += 1
        self.slots_run += len(entries)
        for slot, token, position, previous in entries:
            token = token if check_tokens else -1
            if slot == 0:
                continue
            if not 0 <= slot < len(self.records):
                self.report(slot, position, -1, token, 0, 0, OUT_OF_RANGE)
                continue
            stored_token, stored_position, stored_prev, stored_kv = self.records[slot]
            if previous < 0:
                prev = anchor()
            elif 0 < previous < len(self.records):
                prev = link(*self.records[previous])
            else:
                prev = stored_prev
            kv = self.kv(slot)
            reasons = CHAIN * (signed(prev) != stored_prev) | POSITION * (position != stored_position)
            reasons |= KV * (kv not in (None, stored_kv)) | TOKEN * (token not in (-1, stored_token))
            reasons |= OUT_OF_RANGE * (kv is None or previous >= len(self.records))
            self.report(slot, stored_position, stored_token, token, stored_prev, prev, reasons)

    def write(self, requests):
        """Each request is (seed slot, [(slot, token, position, expected token, expected position), ...])."""
        self.kernels_run += 1
        for seed, tokens in requests:
            prev, last = anchor(), None
            if tokens and seed >= len(self.records):
                self.report(seed, -1, -1, -1, 0, 0, OUT_OF_RANGE)
            elif tokens and seed >= 0:
                prev = link(*self.records[seed])
                last = self.records[seed][1] if self.assert_chain else None
            for slot, token, position, expected_token, expected_position in tokens:
                if slot < 0:
                    continue
                kv = self.kv(slot) if slot < len(self.records) else None
                reasons = WRITE_TOKEN * (token != expected_token) | OUT_OF_RANGE * (kv is None)
                reasons |= WRITE_POSITION * (position != expected_position)
                self.report(slot, position, token, expected_token, prev, expected_position, reasons)
                if last is not None:
                    skipped = position != signed(last + 1)
                    self.report(slot, position, token, token, prev, last + 1, WRITE_POSITION * skipped)
                    last = position
                if slot < len(self.records):
                    self.records[slot] = [token, position, signed(prev), kv or 0]
                    self.slots_run += 1
                prev = link(token, position, prev)
