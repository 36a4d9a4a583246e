"""The MVFC paper: item neighbors within multi-view fuzzy clusters (`mvfc`, `mvkfc`)."""
