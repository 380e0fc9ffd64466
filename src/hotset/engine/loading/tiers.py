"""Whether experts stay on disk, and how much RAM they get if so. Pure: it is told what is free."""

from hotset.engine.config import Config
from hotset.experts.disk import ram_classes
from hotset.host.errors import HotsetError
from hotset.host.memory import format_size
from hotset.plan.ops import Plan


def choose_expert_ram(name: str, plan: Plan, config: Config, room: int, waves: int = 0) -> int | None:
    """The bytes of the disk tier's slots, or None if all experts are to be in RAM.

    `room` is what the rest of the model leaves, and `waves` the scratch that the tier would add. By default the slots
    leave some over for the system, and more if the context is still to grow. If there is no room, they are the fewest.
    """
    asked = config.expert_ram
    if not plan.expert_layers or plan.expert_bytes <= (room if asked is None else min(room, asked)):
        return None
    if asked is None:
        spare = room - waves - (config.prefix_cache or 0)
        return _slots_bytes(plan, spare - spare // (16 if config.ctx else 8))
    if asked < (least := _slots_bytes(plan, 0)):
        raise HotsetError(
            f"--expert-ram {format_size(asked)} is too little for {name}, which needs a slot for each size of expert: "
            f"{least} bytes. Pass --expert-ram {least >> 10}K or more."
        )
    if least <= room - waves < asked:
        raise HotsetError(
            f"--expert-ram {format_size(asked)} is more than the {format_size(room - waves)} of RAM that the rest of "
            f"{name} leaves free. Lower it, or leave it out."
        )
    return _slots_bytes(plan, asked)


def describe_tier(plan: Plan, config: Config, expert_ram: int) -> str:
    cause = "The experts do not fit in the free memory. " if config.expert_ram is None else ""
    return (
        f"{cause}Keeping {format_size(expert_ram)} of {format_size(plan.expert_bytes)} of experts in RAM "
        "(--expert-ram), and reading the rest from disk."
    )


def _slots_bytes(plan: Plan, budget: int) -> int:
    return sum(len(each.slots) * each.slot_bytes for each in ram_classes(plan, budget))
