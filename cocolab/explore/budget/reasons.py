"""Says in words why each layer got its option."""

from typing import NamedTuple

from cocolab.explore.budget.menu import Menu, Option, Selection


class Reason(NamedTuple):
    damage: float
    why: str


def reasons(menu: Menu, chosen: Selection | None) -> dict[str, Reason]:
    """Explain a selection, or the dense network if none was better."""
    if chosen is None:
        return dict.fromkeys(menu.options, Reason(0.0, "Nothing quicker kept the budget"))
    return {name: Reason(o.damage, _why(menu, name, chosen)) for name, o in chosen.items()}


def _why(menu: Menu, name: str, chosen: Selection) -> str:
    own, (usual, *others) = chosen[name], menu.options[name]
    if own.entry is not None:
        saved = (usual.time - own.time) / menu.dense.time
        return f"Saves {saved:.1%} of the time for {_share(own.damage, chosen):.0%} of the damage"
    if own.precision != usual.precision:
        is_quicker = own.time <= usual.time
        return "Quicker in float32" if is_quicker else "Rounding would do too much damage"
    if own.precision == "float32" and menu.choice(menu.dense).precision == "int8":
        return "Rounding would spoil it"
    if any(name in menu.feeders[k] and menu.drops_channels(chosen[k]) for k in menu.feeders):
        return "It loses filters, as the next layer drops channels"
    quicker = [each for each in others if each.time < own.time]
    if name in menu.unmeasured:
        return "Calibration cannot fit it, as its weight is used more than once or in another way"
    if not quicker:
        if any(name in levels for levels in menu.space.levels.values()):
            return "No zeros make it quicker"
        is_named = any(
            k.name == name and any(map(k.matches, menu.space.recipe.layers))
            for k in menu.space.layers
        )
        return "Set by the recipe" if is_named else "No scheme prunes such a layer"

    def price(option: Option) -> float:
        return (option.damage - own.damage) / (own.time - option.time)

    best = min(quicker, key=price)
    return (
        f"At best ({best.family}) it would save {(own.time - best.time) / menu.dense.time:.1%} of "
        f"the time for {_share(best.damage - own.damage, chosen):.0%} more damage"
    )


def _share(damage: float, chosen: Selection) -> float:
    return damage / chosen.damage if chosen.damage else float(damage > 0)
