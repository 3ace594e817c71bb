"""Per-member limits on concurrent requests and bytes, so that no member can exhaust the relay's capacity."""

from collections import defaultdict
from typing import Final

from ..errors import Code, Refused

MAX_REQUESTS_PER_MEMBER: Final = 128
MAX_BYTES_PER_MEMBER: Final = 256 * 1024 * 1024


class RequestSlot:
    """One request's share of its member's limits, which is released when its last reference is removed.

    The HTTP handler and the admitted request each add a reference, because either can outlive the other.
    """

    def __init__(self, member_name: str, active_slots: set[RequestSlot], size_bytes: int) -> None:
        self.member_name, self._active_slots, self.size_bytes = member_name, active_slots, size_bytes
        self._references: set[object] = set()

    def add_reference(self, reference: object) -> None:
        """Add `reference`, and count this slot against the member's limits, even if it was released."""
        self._references.add(reference)
        self._active_slots.add(self)

    def remove_reference(self, reference: object) -> None:
        """Remove `reference` if it is present, and release this slot if no reference remains."""
        self._references.discard(reference)
        if not self._references:
            self._active_slots.discard(self)


class MemberConcurrencyLimiter:
    """Allocates request slots within each member's request and byte limits."""

    def __init__(self) -> None:
        self._slots_by_member: defaultdict[str, set[RequestSlot]] = defaultdict(set)

    def acquire_slot(self, member_name: str, size_bytes: int, reference: object) -> RequestSlot:
        """Return a slot of `size_bytes` with `reference` added, or raise `Refused` if over a limit."""
        active_slots = self._slots_by_member[member_name]
        if len(active_slots) >= MAX_REQUESTS_PER_MEMBER:
            message = f"You have {MAX_REQUESTS_PER_MEMBER} requests in flight, which is a member's limit."
            raise Refused(Code.GATEWAY_BUSY, message)
        if size_bytes + sum(slot.size_bytes for slot in active_slots) > MAX_BYTES_PER_MEMBER:
            message = (
                f"Your in-flight requests would exceed a member's limit of {MAX_BYTES_PER_MEMBER:,} bytes."
            )
            raise Refused(Code.GATEWAY_BUSY, message)
        (slot := RequestSlot(member_name, active_slots, size_bytes)).add_reference(reference)
        return slot
