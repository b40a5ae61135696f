"""An iterator among the arguments is read once, so that all who get it see the same items."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import is_dataclass
from itertools import islice
from typing import Any

from pydantic import BaseModel, Secret

from onceward.toolkit.shown import LEAVES, Replay, stored

MAX_ITEMS = 1_000_000  # An iterator may be endless.


def rewound(value: Any, holder: Callable[[list[Any]], Any] = Replay) -> Any:
    """`value` with each iterator's items in a new `holder`. It copies: a default may be shared."""
    if isinstance(value, Iterator):
        items = value.items if isinstance(value, Replay) else list(islice(value, MAX_ITEMS + 1))
        if len(items) > MAX_ITEMS:
            raise ValueError(f"it yields over {MAX_ITEMS:,} items")
        return holder([rewound(item, holder) for item in items])
    parts: Mapping[Any, Any]
    if isinstance(value, LEAVES):
        return value
    if is_record := isinstance(value, BaseModel) or is_dataclass(type(value)):
        parts = stored(value)
    elif isinstance(value, Secret):
        parts = {0: value.get_secret_value()}
    elif isinstance(value, dict | list | tuple | deque | set | frozenset):
        parts = value if isinstance(value, dict) else dict(enumerate(value))
    else:
        return value
    changed = {key: new for key, old in parts.items() if (new := rewound(old, holder)) is not old}
    if not changed:
        return value
    if is_record or isinstance(value, dict | list | deque):
        value = copy.copy(value)
        for key, new in changed.items():
            if not is_record:
                value[key] = new
            elif key in (getattr(value, "model_extra", None) or ()):
                value.model_extra[key] = new
            else:
                object.__setattr__(value, key, new)  # It may be frozen.
        return value
    items = list({**parts, **changed}.values())
    positional = isinstance(value, Secret) or hasattr(value, "_fields")
    return type(value)(*items) if positional else type(value)(items)
