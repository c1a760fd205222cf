"""The recipe, the user's settings and the limits, each checked when it is made."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from scvi_cplmix._messages import InputError

MIN_CELLS = 20
MIN_TYPE_SIZE = 5
MIN_GENES = 5
MAX_GENES = 40_000
MAX_TYPES = 1000
"""That can be asked for, or given as labels."""
MAX_FOUND_TYPES = 5000
MAX_ARMS = 64
MAX_STATES = 128
MAX_COVARIATE_COLUMNS = 2000
MAX_ARM_TYPE_STATES = 1_000_000
MAX_BATCH_SIZE = 65_536
MAX_NEIGHBOURS = 24
GRAPH_PRIORS = ("state", "state_pairwise", "type")


def whole_number(name: str, value: object, low: int, high: int | None = None) -> int:
    """`value` as an int, if it is a whole number within the bounds."""
    is_whole = isinstance(value, Integral) and not isinstance(value, bool)
    number = int(value) if is_whole else low - 1  # type: ignore[call-overload]
    if number < low or (high is not None and number > high):
        bounds = f"of at least {low}" if high is None else f"from {low} to {high:,}"
        raise InputError(f"`{name}` must be a whole number {bounds}, not {value!r}.")
    return number


def positive_number(name: str, value: object, *, or_zero: bool = False) -> float:
    """`value` as a float, if it is finite and positive."""
    number = float(value) if isinstance(value, Real) else math.nan
    if not (0 < number < math.inf or (or_zero and number == 0)):
        raise InputError(f"`{name}` must be a positive number{' or 0' * or_zero}, not {value!r}.")
    return number


def one_of(name: str, value: object, choices: tuple[object, ...]) -> None:
    """Refuse a value that is not among the choices."""
    if value not in choices:
        raise InputError(f"`{name}` is one of {', '.join(map(repr, choices))}, not {value!r}.")


@dataclass(frozen=True)
class TypeRule:
    """What decides the types. :doc:`/model` gives the score at which two clusters are merged.

    One rule serves all data, and `python -m benchmarks rule` fits its four weights.

    Examples
    --------
    >>> recipe = Recipe(type_rule=TypeRule(n_neighbours=20))
    """

    n_neighbours: int = 12
    """Of a cell in each arm's graph. More give steadier types, and fewer find rarer ones."""
    resolution: float = 4.0
    """Of each arm's Leiden run. It only has to give clusters that are finer than types."""
    links: float = 0.63
    """The weight of the log share of links that join two clusters."""
    effect: float = -0.39
    """The weight of their log effect size."""
    sample: float = -0.23
    """The weight of the log number of cells. The more there are, the surer a difference."""
    intercept: float = 0.95
    """Added to the score. Two clusters are one type if their score is above 0."""
    step: float = 0.85
    """The fine level stops merging this far above 0."""
    class_height: float = 1.5
    """Types that join below this height of the tree are one class of the coarse level."""

    def __post_init__(self) -> None:
        # As plain numbers, since a saved model holds no others.
        vars(self).update(
            n_neighbours=whole_number("n_neighbours", self.n_neighbours, 2, MAX_NEIGHBOURS),
            resolution=positive_number("resolution", self.resolution),
            step=positive_number("step", self.step),
            class_height=positive_number("class_height", self.class_height),
        )
        for name in ("links", "effect", "sample", "intercept"):
            value = getattr(self, name)
            if not (isinstance(value, Real) and math.isfinite(value)):
                raise InputError(f"`{name}` must be a finite number, not {value!r}.")
            vars(self)[name] = float(value)


COMPONENT_RULE = TypeRule(effect=-0.46, sample=-0.28, intercept=0.91)
"""For principal components, which further modalities and two graph priors read."""


@dataclass(frozen=True)
class Recipe:
    """How the model is built and trained. Vary one with :func:`dataclasses.replace`.

    Examples
    --------
    >>> from dataclasses import replace
    >>> recipe = replace(RECIPES["paper"], coupling="aitchison")
    """

    arms: Literal["linear", "dense"] = "linear"
    """Linear arms model the counts, and dense arms log(1 + CPM) of the genes."""
    augmenter: Literal["neighbours", "autoencoder", "walk", "identity"] = "neighbours"
    """What makes the arms' copies. ``"walk"`` takes real cells, a few neighbours away."""
    coupling: Literal["agreement", "balanced_agreement", "aitchison", "perturbed_aitchison"] = (
        "agreement"
    )
    """How disagreement between two arms is measured. The balanced form favours equal types."""
    coupling_weight: float = 100.0
    """λ, the price of disagreement."""
    guided: bool = True
    """Start each arm from its own clusters, take the types from their consensus, and learn p(c).
    Otherwise the start is random, p(c) is uniform and the number of types is fixed."""
    reconstruct_copies: bool = False
    """Each arm reconstructs its copy. Otherwise it reconstructs the cell, so that the state
    describes the cell, and copies serve the coupling alone."""
    temperature: float | None = None
    """Of the Gumbel-softmax sample of the type. `None` draws one type, straight through."""
    n_states: int = 5
    """State dimensions, unless the model is given its own number."""
    batch_size: int = 128
    """Cells in each step."""
    learning_rate: float = 1e-3
    """Adam's step size."""
    n_steps: int | None = None
    """The training budget, unless `n_epochs` gives it. `None` fits it to the data."""
    n_epochs: int | None = None
    """The training budget in passes over the cells."""
    n_arms: int = 5
    """The number of arms, unless the model is given its own."""
    n_count_steps: int | None = None
    """The steps in which linear arms learn the counts, before they agree on types. `None` fits
    them to the data, and 0 is the control."""
    type_rule: TypeRule | None = None
    """What decides the RNA's types. `None` is the rule that was fitted to such features."""

    def __post_init__(self) -> None:
        if not isinstance(self.type_rule, TypeRule | None):
            raise InputError(f"`type_rule` is a TypeRule or None, not {self.type_rule!r}.")
        for name in ("arms", "augmenter", "coupling"):
            one_of(name, getattr(self, name), get_args(Recipe.__annotations__[name]))
        for name in ("guided", "reconstruct_copies"):
            one_of(name, getattr(self, name), (True, False))
        # As plain numbers, since a saved model holds no others.
        vars(self).update(
            coupling_weight=positive_number("coupling_weight", self.coupling_weight, or_zero=True),
            learning_rate=positive_number("learning_rate", self.learning_rate),
            n_states=whole_number("n_states", self.n_states, 1, MAX_STATES),
            batch_size=whole_number("batch_size", self.batch_size, 2, MAX_BATCH_SIZE),
            n_arms=whole_number("n_arms", self.n_arms, 1, MAX_ARMS),
        )
        if self.temperature is not None:
            vars(self).update(temperature=positive_number("temperature", self.temperature))
        for name in ("n_steps", "n_epochs"):
            if getattr(self, name) is not None:
                vars(self)[name] = whole_number(name, getattr(self, name), 1)
        if self.n_count_steps is not None:
            vars(self).update(n_count_steps=whole_number("n_count_steps", self.n_count_steps, 0))
        if self.arms == "dense" and self.guided:
            raise InputError(
                "Dense arms cannot start from a partition. Pass `guided=False` too, or vary "
                "`RECIPES['paper']`."
            )


RECIPES = {
    "default": Recipe(),
    "paper": Recipe(
        arms="dense",
        augmenter="autoencoder",
        coupling="perturbed_aitchison",
        coupling_weight=1.0,
        guided=False,
        reconstruct_copies=True,
        temperature=1.0,
        n_states=2,
        batch_size=1000,
        learning_rate=1e-3,
        n_epochs=10_000,
        n_arms=2,
    ),
}


@dataclass
class Settings:
    """The user's choices for a model, checked."""

    n_types: int | None
    max_types: int
    n_arms: int
    n_states: int
    recipe: Recipe
    graph_prior: str | None
    seed: int

    def __post_init__(self) -> None:
        self.max_types = whole_number("max_types", self.max_types, 1, MAX_FOUND_TYPES)
        self.n_arms = whole_number("n_arms", self.n_arms, 1, MAX_ARMS)
        self.n_states = whole_number("n_states", self.n_states, 1, MAX_STATES)
        self.seed = whole_number("seed", self.seed, 0, 2**32 - 1)
        if self.n_types is not None:
            self.n_types = whole_number("n_types", self.n_types, 1, MAX_TYPES)
            self.max_types = max(self.max_types, self.n_types)
        elif not self.recipe.guided:
            raise InputError("The paper's recipe cannot find the number of types: pass `n_types`.")
        one_of("graph_prior", self.graph_prior, (None, *GRAPH_PRIORS))

    @classmethod
    def chosen(
        cls,
        n_types: int | None,
        max_types: int | None,
        n_arms: int | None,
        n_states: int | None,
        recipe: str | Recipe,
        graph_prior: str | None,
        seed: int,
    ) -> "Settings":
        """From the model's arguments, with the recipe's values for those left out."""
        if not isinstance(recipe, Recipe):
            if recipe not in tuple(RECIPES):
                raise InputError(f"`recipe` is 'default', 'paper' or a Recipe, not {recipe!r}.")
            recipe = RECIPES[recipe]
        ceiling = MAX_FOUND_TYPES if max_types is None else max_types
        n_states = recipe.n_states if n_states is None else n_states
        n_arms = recipe.n_arms if n_arms is None else n_arms
        settings = cls(n_types, ceiling, n_arms, n_states, recipe, graph_prior, seed)
        if max_types is None:
            room = MAX_ARM_TYPE_STATES // (settings.n_arms * settings.n_states)
            settings.max_types = max(min(ceiling, room), settings.n_types or 1)
        elif (settings.n_types or 0) > max_types:
            raise InputError(f"`n_types` is {n_types}, which is more than `max_types`.")
        return settings

    def check_size(self, n_cells: int) -> None:
        """Refuse more types than the cells allow, and more weights than the limit."""
        most = n_cells // MIN_TYPE_SIZE
        if self.n_types is not None and self.n_types > most:
            raise InputError(
                f"{n_cells:,} cells allow at most {most:,} types, not {self.n_types:,}. "
                "Lower `n_types`."
            )
        n_types = self.n_types or min(self.max_types, most)
        if self.n_arms * n_types * self.n_states > MAX_ARM_TYPE_STATES:
            raise InputError(
                f"{self.n_arms} arms × {n_types} types × {self.n_states} states is past the "
                f"limit of {MAX_ARM_TYPE_STATES:,}. Lower `n_arms`, `max_types` or `n_states`."
            )
