"""The archives that released versions wrote, and the settings of their models."""

from pathlib import Path

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released"

SMALL_MODEL_SETTINGS = {
    **{f"{name}.rank": 3 for name in ("als", "ials", "svdpp", "bayes")},
    **{f"{name}.trees": 10 for name in ("mfxgb", "stack", "ranker")},
    **{f"{name}.{layer}_groups": 1 for name in ("bcf", "mcbcf") for layer in ("mapped", "enhanced")},
    "bayes.sweeps": 5,
    "bayes.directions": 4,
    "elmcf.hidden_units": 4,
    "mvfc.clusters": 4,
    "mvkfc.clusters": 4,
    "ease.neighbours": 8,
    "itemknn.neighbours": 8,
}
