"""Recommend to the outlier users that training detected, whose history may be that of many people."""

from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from sparkcf.data.outliers import is_guest_id
from sparkcf.inference.fitted_model import FittedModel
from sparkcf.kernels.arrays import Array
from sparkcf.scorers.base import UserBatch


@dataclass(frozen=True)
class OutlierUsers:
    """The codes of a model's outlier users, and of those among them whose id is a placeholder for all guests."""

    codes: Array
    guest_codes: Array

    @staticmethod
    def from_model(model: FittedModel) -> OutlierUsers | None:
        """Return the outlier users that `model` recorded in training, or None if it recorded none."""
        user_ids = pa.array(model.metadata["data"].get("outlier_users", ()), pa.string())
        if not len(user_ids):
            return None
        codes = model.users.ids.encode(user_ids)
        return OutlierUsers(codes, codes[is_guest_id(user_ids)])

    def clear_shared_histories(self, users: UserBatch, list_length: int) -> UserBatch:
        """Return `users` without the events of guest ids, and of outliers with fewer than `list_length` unseen items.

        Such a user then gets the list of an anonymous visitor, instead of a short list of obscure items.
        """
        events = users.events
        distinct_item_counts = events.sum_rows(events.mark_pair_starts())
        has_seen_catalog = distinct_item_counts > events.column_count - list_length
        is_guest = np.isin(users.codes, self.guest_codes)
        is_shared = is_guest | (np.isin(users.codes, self.codes) & has_seen_catalog)
        if not is_shared.any():
            return users
        return replace(users, events=events.filter(~is_shared[events.rows]))
