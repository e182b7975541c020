"""Three-state PATCH: an absent field is left alone, `null` clears it, and a value sets it.

A patch is validated twice. Each field is checked on its own when the request is parsed.
Cross-field validators also need the fields that the client left out, so they run later, in
`apply_patch`, on the stored resource merged with the patch.
"""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, MutableMapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Annotated, Any, ClassVar, Self

import pydantic_core
import sqlalchemy
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    PlainValidator,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    WrapValidator,
    create_model,
    field_validator,
    model_validator,
)

from surefoot.core.errors import ConfigurationError, invalid, violation
from surefoot.rest.pagination.values import plain, storable
from surefoot.rest.violations import describe

# The value of an absent field. pydantic has this sentinel from 2.12, and leaves it out of dumps.
MISSING: Any = getattr(pydantic_core, "MISSING", object())
# The options that a patch's field copies from the resource's field, besides type and validators.
_FIELD_OPTIONS = (
    *("alias", "alias_priority", "validation_alias", "serialization_alias", "discriminator"),
    *("title", "field_title_generator", "description", "examples", "deprecated"),
    *("json_schema_extra", "exclude", "repr"),
)

_VALIDATORS: Mapping[str, Any] = {
    "before": BeforeValidator,
    "after": AfterValidator,
    "plain": PlainValidator,
    "wrap": WrapValidator,
}


class Patch(BaseModel):
    """The base class of the models that `patch_model` makes."""

    # The model with which `_merge` validates the whole resource. It is None if the resource's
    # model has no cross-field validator.
    __whole_model__: ClassVar[type[BaseModel] | None] = None
    # The fields with a validator that may look at other fields.
    __cross_fields__: ClassVar[frozenset[str]] = frozenset()

    # The request's JSON, and the fields as they were parsed, before the handler could edit them.
    _sent: dict[str, Any] = PrivateAttr(default_factory=dict)
    _parsed: dict[str, Any] = PrivateAttr(default_factory=dict)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_what_was_sent(cls, sent: Any, parse: Callable[[Any], Self]) -> Self:
        if cls.__whole_model__ is None or not isinstance(sent, dict):
            return parse(sent)
        patch = parse(_apply_before_validators(cls.__whole_model__, deepcopy(sent)))
        patch._sent, patch._parsed = sent, dict(vars(patch))
        return patch


def patch_model(model: type[BaseModel], *, exclude: Iterable[str] = ()) -> type[BaseModel]:
    """Derive the request model of a PATCH from a resource's model, by making each field optional.

    Aliases, constraints and validators are kept. A field that the client leaves out reads as
    pydantic's `MISSING`, so that it can be told from `null`.

    Args:
        model: The model of the fields that clients may set.
        exclude: The names of fields to leave out, such as `id`. Frozen fields are left out too.

    Returns:
        A model for the handler's body parameter. Pass its instances to `apply_patch`.
    """
    excluded = {exclude} if isinstance(exclude, str) else set(exclude)
    if unknown := sorted(excluded - model.model_fields.keys()):
        raise ConfigurationError(f"{model.__name__} has no field {unknown[0]!r} to exclude.")
    model.model_rebuild()
    fields: dict[str, Any] = {}
    cross_fields = set()
    for name, declared in model.model_fields.items():
        rules = [*declared.metadata, *_field_validators(model, name)]
        if any(map(_reads_other_fields, rules)):
            cross_fields.add(name)
            rules = [
                _ignoring_errors(rule) if _reads_other_fields(rule) else rule for rule in rules
            ]
        if name not in excluded and not declared.frozen:
            options = {option: getattr(declared, option) for option in _FIELD_OPTIONS}
            options |= {"default_factory": lambda: MISSING, "validate_default": False}
            fields[name] = Annotated[declared.annotation, Field(**options), *rules]
    config = model.model_config | {"title": None}
    patch = create_model(
        f"{model.__name__}Patch",
        __base__=Patch,
        __config__=config,
        __module__=model.__module__,
        **fields,
    )
    found = model.__pydantic_decorators__
    cross_fields.update(name for old in found.validators.values() for name in old.info.fields)
    if (
        cross_fields
        or found.model_validators
        or found.root_validators
        or model.__pydantic_post_init__
    ):
        patch.__whole_model__ = _make_whole_model(model)
        patch.__cross_fields__ = frozenset(cross_fields)
    return patch


def apply_patch(target: Any, patch: BaseModel) -> None:
    """Set the fields that a PATCH request sent, and leave the others alone.

    Validators that compare several fields run here, on the resource as it would become.

    Args:
        target: The resource to change: an ORM row, any other object, or a dict.
        patch: An instance of a model that `patch_model` made.

    Raises:
        ApiError: `VALIDATION_FAILED`, a 400, if the result would break a rule of the model or not
            fit its columns. No field is then set.
    """
    if not isinstance(patch, Patch):
        raise TypeError("apply_patch() takes an instance of a model that patch_model() made.")
    changes = {name: value for name, value in vars(patch).items() if value is not MISSING}
    if patch.__whole_model__ is not None:
        changes = _merge(patch.__whole_model__, target, patch, changes)
    faults, mapper = [], sqlalchemy.inspect(type(target), raiseerr=False)
    for name, value in changes.items():
        key, column = _input_name(type(patch), name), mapper.columns.get(name) if mapper else None
        if column is None:
            changes[name] = value if isinstance(target, BaseModel) else plain(value)
        elif value is None and _is_not_null(column):
            faults.append(violation("body", key, "NOT_NULLABLE", f"{key} cannot be null"))
        else:
            try:
                changes[name] = storable(value, column.type)
            except ValueError:
                faults.append(
                    violation("body", key, "NOT_STORABLE", f"{key} cannot hold this value")
                )
    if faults:
        raise invalid(faults)
    for name, value in changes.items():
        if isinstance(target, MutableMapping):
            target[name] = value
        elif (
            not mapper
            and isinstance(target, BaseModel)
            and target.model_config.get("validate_assignment")
        ):
            # Bypass `validate_assignment`. The values are valid together, but the resource may be
            # invalid after only some of them have been set.
            vars(target)[name] = value
            target.model_fields_set.add(name)
        else:
            setattr(target, name, value)


@dataclass
class _Merging:
    """What `_merge_field` needs to know. It gets this through pydantic's validation context."""

    # The values that do not come from the client: the resource's own, and the handler's edits.
    stored: dict[str, Any]
    # The fields that clients may set and that the handler has not edited.
    settable: set[str]
    cross_fields: frozenset[str]
    # The stored values in the form in which the model's validators saw them.
    shown: dict[str, Any] = field(default_factory=dict)


def _make_whole_model(model: type[BaseModel]) -> type[BaseModel]:
    """Make a subclass of the resource's model in which `_merge_field` validates every field."""
    validators: Any = {"_surefoot_merge": field_validator("*", mode="wrap")(_merge_field)}
    whole = create_model(model.__name__, __base__=model, __validators__=validators)
    if sqlalchemy.inspect(model, raiseerr=False):
        # The model is a SQLModel table. Its subclass must be plain data, not a row.
        whole.model_config["table"] = False  # type: ignore[typeddict-unknown-key]
        for name in whole.model_fields:
            type.__setattr__(whole, name, None)
    # Keep pydantic from calling the model's own `__init__`, which loses the validation context.
    whole.__pydantic_custom_init__ = False
    whole.model_rebuild(force=True)
    return whole


def _merge(
    whole: type[BaseModel], target: Any, patch: Patch, changes: dict[str, Any]
) -> dict[str, Any]:
    """Validate the resource as it would be after the patch, and return the values to set.

    These are the fields that the client sent, and any that the model's validators derive from them.
    """
    read = target.get if isinstance(target, Mapping) else lambda *args: getattr(target, *args)
    stored = {name: read(name, MISSING) for name in whole.model_fields if name not in changes}
    for name, declared in whole.model_fields.items():
        if stored.get(name) is MISSING and not declared.is_required():
            stored[name] = declared.get_default(call_default_factory=True, validated_data=stored)
    as_parsed = {n for n, v in vars(patch).items() if v is patch._parsed.get(n, MISSING)}
    # A value that the handler has set on the patch is trusted, as a stored value is.
    edited = {name: value for name, value in changes.items() if name not in as_parsed}
    merging = _Merging(stored | edited, as_parsed, patch.__cross_fields__)
    document = deepcopy(patch._sent) | {_input_name(whole, n): v for n, v in merging.stored.items()}
    try:
        merged = whole.__pydantic_validator__.validate_python(
            document, from_attributes=True, by_alias=True, by_name=True, context={Patch: merging}
        )
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise invalid([describe(fault) for fault in faults]) from None
    values = {name: getattr(merged, name) for name in whole.model_fields}
    return edited | {n: v for n, v in values.items() if v != merging.shown.get(n, MISSING)}


def _merge_field(value: Any, validate: Callable[[Any], Any], info: ValidationInfo) -> Any:
    """Validate one field of the merged resource.

    A stored value is not transformed a second time, as a hashed password must not be hashed again.
    An invalid stored value fails the request only if its field has a cross-field validator.
    """
    merging: _Merging | None = (info.context or {}).get(Patch)
    name = str(info.field_name)
    if merging is None or name not in merging.stored:
        return validate(value)
    shown = stored = merging.stored[name]
    if name in merging.settable and value != stored:
        return validate(value)
    try:
        typed = stored if stored is MISSING else validate(stored)
        # Validators expect an enum or a nested model where a column holds a string or a dict.
        if type(typed) is not type(stored) or not isinstance(stored, Hashable):
            shown = typed
    except ValidationError:
        if merging.cross_fields & {name, "*"}:
            raise
    merging.shown[name] = shown
    return shown


def _apply_before_validators(model: type[BaseModel], sent: dict[str, Any]) -> dict[str, Any]:
    """Let the model's `before` validators transform the sent values, and ignore their errors.

    `_merge` runs these validators again on the whole resource, and reports their errors.
    """
    shaped = dict(sent)
    for validator in reversed(model.__pydantic_decorators__.model_validators.values()):
        if validator.info.mode == "before":
            # The validator expects a whole resource, so it may raise anything for a part of one.
            with suppress(Exception):
                shaped = dict(validator.func(shaped))
    return {key: shaped[key] for key in sent if key in shaped}


def _field_validators(model: type[BaseModel], name: str) -> Iterator[Any]:
    for validator in model.__pydantic_decorators__.field_validators.values():
        if {name, "*"} & set(validator.info.fields):
            yield _VALIDATORS[validator.info.mode](validator.func)


def _reads_other_fields(rule: Any) -> bool:
    """Whether `rule` is a validator that takes `info`, whose `data` holds the other fields."""
    if isinstance(rule, BeforeValidator | AfterValidator | PlainValidator | WrapValidator):
        # A built-in function may have no signature.
        with suppress(ValueError):
            parameters = list(inspect.signature(rule.func).parameters.values())
            further = parameters[2 if isinstance(rule, WrapValidator) else 1 :]
            return any(p.default is p.empty and p.kind < p.VAR_POSITIONAL for p in further)
    return False


def _ignoring_errors(rule: Any) -> Any:
    """Wrap a cross-field validator so that it may transform a value, but cannot refuse it.

    The other fields are not known while the request is parsed. `_merge` reports the errors later.
    """

    def attempt(value: Any, *further: Any) -> Any:
        with suppress(Exception):
            return rule.func(value, *further)
        return further[0](value) if isinstance(rule, WrapValidator) else value

    return replace(rule, func=wraps(rule.func)(attempt))


def _input_name(model: type[BaseModel], name: str) -> str:
    alias = name in model.model_fields and model.model_fields[name].validation_alias
    return alias if isinstance(alias, str) else name


def _is_not_null(column: Any) -> bool:
    # A NOT NULL column of type JSON can still take None, which it stores as JSON's `null`.
    return getattr(column, "nullable", True) is False and not column.type.should_evaluate_none
