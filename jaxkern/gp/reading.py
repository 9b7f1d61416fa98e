"""A user's tables as arrays, read as a model has read them before, or for the first time."""

from typing import Any, NamedTuple

import jax
import numpy as np

from jaxkern.core.frames import Schema, is_frame, read, require_same_rows, split
from jaxkern.core.inputs import as_array, as_rows, concrete
from jaxkern.core.parameters import Frozen, checked, modules_in, replace, trainable
from jaxkern.gp.model import Model
from jaxkern.inference.sparse import ready_for
from jaxkern.kernels.categorical import Coregional
from jaxkern.kernels.reading import map_readers, read_for
from jaxkern.likelihoods.given import as_dict
from jaxkern.observe.functionals import Observations, points_of
from jaxkern.runtime.pinning import remembering


class Arrays(NamedTuple):
    """The arguments of a verb that go by row, in the remembered order of columns but unchecked."""

    X: Any
    y: Any
    y_variance: Any
    where: Any
    given: Any = None


def read_inputs(model: Model, X: Any) -> tuple[Model, Any, Schema]:
    """The model, ready for the columns of X; the numbers of X; and how they were read."""
    model, rows, schema = read_for(model, X, known=model._schema)
    if (inference := ready_for(model.inference, model.kernel, rows, schema)) is not model.inference:
        model = replace(model, inference=inference)
    # Arrays of days and codes read the same whatever is remembered, and change no structure.
    if any(column.name or column.categories or column.zone for column in schema.columns or ()):
        model = remembering(model, schema)
    return model, rows, schema


def read_targets(schema: Schema, rows: Arrays, name: str = "y") -> Arrays:
    """The arguments, if their rows match, with the remembered outputs in order. X stays as is."""
    X, y, y_variance, where, keys = rows._replace(given=as_dict(rows.given))
    named = {f"given[{key!r}]": value for key, value in keys.items()}
    require_same_rows(X=X, **{name: y}, y_variance=y_variance, where=where, **named)

    def by_output(value: Any, name: str) -> Any:
        """Columns with other names than the outputs', such as their errors', go by position."""
        is_named = is_frame(value) and {c.name for c in split(value)} & set(schema.outputs)
        return schema.targets(value, name) if is_named else value

    y = schema.targets(y, name)
    keys = {key: by_output(value, f"given[{key!r}]") for key, value in keys.items()}
    return Arrays(X, y, by_output(y_variance, "y_variance"), by_output(where, "where"), keys)


def groups_with_noise(model: Model, X: Any) -> tuple[str, ...]:
    """What the groups of a stack observe, if each has its own noise and they can be told apart."""
    known, noise = model._schema.groups, getattr(model, "noise_variance", None)
    groups = X._schema.groups if isinstance(X, Observations) else ()
    if model._shape or getattr(noise, "shape", ()) != (len(groups),):
        return known
    if known and groups != known:
        raise ValueError(
            f"noise_variance has a value for each of the groups {list(known)}, but the groups of X "
            f"are {list(groups)}. Stack them in that order."
        )
    return groups if len(set(groups)) > 1 else known


def _outputs(model: Model, y: Any) -> tuple[str, ...]:
    """The names of the outputs. Independent ones may be replaced by others altogether."""
    known, names = model._schema.outputs, [c.name for c in split(y)] if is_frame(y) else []
    if not names or known and (model._shape or set(names) & set(known)):
        return known
    return tuple(map(str, names)) if len(set(names)) == len(names) > 1 and all(names) else ()


def read_data(model: Model, rows: Arrays) -> tuple[Model, Arrays, Schema]:
    """The model, which now remembers how these data are read; the data; and all that is known."""
    remembered = {"groups": groups_with_noise(model, rows.X), "outputs": _outputs(model, rows.y)}
    model, X, schema = read_inputs(model, rows.X)
    schema = schema.having(**remembered)
    model = remembering(model, model._schema.having(**remembered))
    rows = read_targets(schema, rows)
    return model, rows._replace(X=X, y=model._as_numbers(rows.y)), schema


def read_to_fit(model: Any, rows: Arrays, frozen: Frozen) -> tuple[Any, Arrays]:
    """`read_data`, for a model that is to be trained, or any pytree with an objective."""
    if not isinstance(model, Model):
        return model, read_targets(Schema(), rows)._replace(X=read(rows.X)[0])
    model, arrays, schema = read_data(model, rows)
    if any(isinstance(part, Coregional) for part in modules_in(model.kernel)):
        _require_every_output(model, arrays, frozen)
    return model, arrays


def _require_every_output(model: Model, arrays: Arrays, frozen: Frozen) -> None:
    """Refuse to train a `Coregional` kernel on rows that lack one of its outputs."""
    X = concrete(as_rows(points_of(arrays.X)))
    kept = True if arrays.where is None else concrete(as_array(arrays.where, "where"))
    if X is None or kept is None or np.shape(kept) not in ((), X.shape[:1]):
        return
    columns = model._schema.columns

    def check(part: Any, places: list[int]) -> Any:
        if isinstance(part, Coregional) and any(jax.tree.leaves(part)) and len(places) == 1:
            seen = np.isin(np.arange(part.n_outputs), X[np.asarray(kept, bool), ..., places[0]])
            labels = columns[places[0]].categories if columns else ()
            if not seen[code := int(seen.argmin())]:
                output = labels[code] if code < len(labels) else code
                raise ValueError(
                    f"X has no row of Coregional's output {output!r}, so nothing ties it to the "
                    "others. Observe it somewhere, or give Coregional fewer outputs."
                )
        return part

    model = checked(model)
    is_trained = jax.tree.unflatten(jax.tree.structure(model), trainable(model, frozen))
    map_readers(check, is_trained.kernel, range(X.shape[1]))
