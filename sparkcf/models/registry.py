"""The registry of algorithms by name. An algorithm's module is imported on first use."""

from importlib import import_module

from sparkcf.errors import UserError
lazy from sparkcf.models.base import Algorithm

# Each algorithm's module within `sparkcf.models`. The module defines an `Algorithm` under the name in upper case.
ALGORITHM_MODULES = {
    "auto": "auto",
    "popular": "baselines.popular",
    "baseline": "baselines.bias",
    "als": "factorization.als",
    "ials": "factorization.ials",
    "svdpp": "factorization.svdpp",
    "mfxgb": "mfxgb",
    "nmf": "nmfd",
    "nmfd": "nmfd",
    "bcf": "mcbcf.model",
    "mcbcf": "mcbcf.model",
    "elmcf": "elmcf.model",
    "lrcf": "elmcf.lrcf",
    "userknn": "neighborhood.userknn",
    "itemknn": "neighborhood.itemknn",
    "mvfc": "mvfc.model",
    "mvkfc": "mvfc.model",
    "bayes": "bayes.model",
    "stack": "ensemble.stack",
    "ease": "neighborhood.ease",
    "ranker": "ranker.model",
}
ALGORITHM_NAMES = tuple(ALGORITHM_MODULES)


def validate_algorithm_name(name: str) -> str:
    """Return `name`, or raise UserError if it is not a registered algorithm."""
    if name not in ALGORITHM_MODULES:
        raise UserError(f"unknown algorithm '{name}'. Valid algorithms: {', '.join(ALGORITHM_NAMES)}.")
    return name


def load_algorithm(name: str) -> Algorithm:
    """Import and return the algorithm `name`, or raise UserError if it is not registered."""
    validate_algorithm_name(name)
    module = import_module(f"sparkcf.models.{ALGORITHM_MODULES[name]}")
    return getattr(module, name.upper())
