"""Finds a sequence's tokens and its state, in a call that carries states."""

from typing import Any, NamedTuple

from tilewave.runtime.cpu import ir
from tilewave.runtime.cpu.ir import Value, where
from tilewave.runtime.sequences import SequencesSpec


class Sequence(NamedTuple):
    row: Value  # of the batch
    first: Value
    end: Value
    slot: Value
    kept_end: Value  # the state is left as it is before this token
    is_skipped: Value  # its tokens get zeros


class Sequences(NamedTuple):
    """If they are packed, two more stand for the tokens before the first and after the last, and are skipped."""

    count: Any
    tokens: Any
    states: Any
    cu_seqlens: Any
    slots: Any
    kept: Any

    @classmethod
    def of(cls, spec: SequencesSpec) -> "Sequences":
        return cls(spec.count, spec.tokens, spec.states, spec.cu_seqlens, spec.slots, spec.kept)

    @property
    def visited(self) -> int:
        return self.count + (2 if self.cu_seqlens else 0)

    def find(self, index: Value) -> Sequence:
        zero, is_real = ir.constant(0, "i64"), index < self.count
        row, first, end = index, zero, self.tokens
        if self.cu_seqlens:

            def offset(number: Value) -> Value:
                return ir.clamp(self.cu_seqlens[ir.minimum(number, self.count)], 0, self.tokens)

            row, is_after = zero, index.equals(self.count)
            first = where(index > self.count, 0, offset(index))
            end = where(is_real, offset(index + 1), where(is_after, self.tokens, offset(zero)))
        slot, kept = ir.Variable(where(is_real, index, -1)), ir.Variable(self.tokens)
        with ir.when(is_real):
            if self.slots:
                slot.value = self.slots[index]
            if self.kept:
                kept.value = ir.maximum(self.kept[index], 0)
        is_skipped = (slot.value < 0) | (slot.value >= self.states)
        end = ir.maximum(end, first)
        return Sequence(row, first, end, slot.value, ir.minimum(first + kept.value, end), is_skipped)
