"""The order in which POP's release lists a fold's novel classes.

It iterates over a Python set, whose order for COCO's folds depends on the interpreter's version.
"""

_PYTHON_36_ORDERS = (
    (1, 33, 65, 5, 37, 69, 9, 41, 73, 13, 45, 77, 17, 49, 61, 21, 53, 25, 29, 57),
    (2, 34, 58, 66, 6, 38, 70, 10, 42, 74, 14, 46, 78, 18, 50, 22, 54, 62, 26, 30),
    (3, 35, 67, 7, 39, 59, 71, 11, 43, 75, 15, 47, 79, 19, 51, 55, 23, 27, 63, 31),
    (32, 64, 4, 36, 68, 8, 40, 72, 12, 44, 60, 76, 16, 48, 80, 20, 52, 24, 56, 28),
)
"""`list(set(range(fold + 1, fold + 78, 4)))` under CPython 3.6. VOC's folds and all base classes ascend."""


def list_class_orders(novel: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """Returns the possible orders of the ascending classes `novel`, by name."""
    python_36_order = next((order for order in _PYTHON_36_ORDERS if tuple(sorted(order)) == novel), novel)
    return {"ascending": novel, "python3.6": python_36_order}
