"""Item-to-item and user-to-user models: `itemknn`, `userknn` and `ease`."""
