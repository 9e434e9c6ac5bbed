"""A count out of a total, with how far it can be trusted."""

import math
from typing import Any

Z = 1.959963984540054  # 95% of a normal distribution lies within this many deviations


def share(count: int, total: int) -> dict[str, Any]:
    """With Wilson's 95% interval, which also holds for few rows and near 0% and 100%."""
    if not total:
        return {"count": 0, "of": 0, "share": None, "interval": None}
    centre = (count + Z**2 / 2) / (total + Z**2)
    margin = Z * math.sqrt(count * (total - count) / total + Z**2 / 4) / (total + Z**2)
    interval = [round(abs(centre - margin), 6), round(centre + margin, 6)]
    return {"count": count, "of": total, "share": count / total, "interval": interval}
