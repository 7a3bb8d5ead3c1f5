"""Read options from a TOML file or a stored result, and merge them with the explicit options."""

import os
import re
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Final

from .. import limits, parsing
from ..data.source import TableOptions
from ..errors import BadInput
from ..model.parts import PARAMETERS
from ..model.rules import RULES
from ..parsing import is_user_function_name
from .option_parsing import parse_options
from .options import (
    CATEGORICAL_OPTIONS,
    FUNCTION_OPTIONS,
    MUTUALLY_EXCLUSIVE_OPTIONS,
    NAMES_ALLOWED_IN_RULES,
    OPTIONS,
    TABLE_OPTIONS,
    ParsedOptions,
    drop_options,
    get_swept_functions,
    replace_options,
)

if TYPE_CHECKING:
    from ..results.result import ResultHeader

# The first bytes of an HDF5 file, and of the two variants of netCDF 3.
_RESULT_FILE_SIGNATURES = (b"\x89HDF\r\n\x1a\n", b"CDF\x01", b"CDF\x02")
_MAX_QUOTED_LINE_LENGTH = 80
# The options that determine the content of the loaded examples, and so their hash.
_DATA_OPTIONS = {"data", "raw_inputs", "standardize", *TableOptions._fields}
STORED_RELEASE_KEY: Final = "stored_release"  # see ParsedOptions


def apply_config_file(explicit: ParsedOptions) -> ParsedOptions:
    """Merge the `explicit` options over those of the file that their `config` names, if any.

    The file is either TOML or a stored result, whose run is then replayed.
    """
    if "config" not in explicit:
        return explicit
    path = explicit["config"]
    try:
        with path.open("rb") as file:
            content = file.read(max(map(len, _RESULT_FILE_SIGNATURES)))
            is_result = content.startswith(_RESULT_FILE_SIGNATURES)
            if not is_result:
                content += file.read(limits.MAX_CONFIG_BYTES)
    except OSError as error:
        raise BadInput(f"cannot read the config {path}: {error.strerror}") from error
    if is_result:
        stored = _load_replay_options(path)
        _validate_replay(path, stored, explicit)
    else:
        stored = _load_toml_options(path, content)
    # The data file is looked for next to the config first, and then in the working directory.
    if isinstance(data := stored.get("data"), Path) and (path.parent / data).exists():
        stored["data"] = path.parent / data
    return _merge_options(stored, explicit)


def _load_toml_options(path: Path, content: bytes) -> ParsedOptions:
    """Parse the `content` of the TOML config at `path`, and locate the functions that it names."""
    try:
        options = parse_options(_parse_toml(content))
        if "config" in options:
            raise BadInput("a config cannot name another config")
    except BadInput as error:
        raise BadInput(f"{path}: {error}") from None
    for role in FUNCTION_OPTIONS:
        if role in options:
            reference = _resolve_function_path(path, str(options.get(role)))
            options = replace_options(options, {role: reference})
        if references := get_swept_functions(options, role):
            options["sweep"][role] = [
                _resolve_function_path(path, str(name)) for name in references
            ]
    return options


def _parse_toml(content: bytes) -> dict[str, object]:
    """Decode and parse a TOML document, or raise BadInput that quotes the offending line."""
    if len(content) > limits.MAX_CONFIG_BYTES:
        raise BadInput(f"a config may have at most {limits.MAX_CONFIG_BYTES // 10**6} MB")
    try:
        text = content.decode("utf-8-sig")
        return tomllib.loads(text)
    except UnicodeDecodeError:
        raise BadInput("this is not UTF-8 text; save it as UTF-8") from None
    except (ValueError, RecursionError) as error:
        message = f"not valid TOML: {error}"
        if match := re.search(r"line (\d+)", message):
            line = text.split("\n")[int(match[1]) - 1].strip()[:_MAX_QUOTED_LINE_LENGTH]
            message += f": {line!r}; write key = value, text in straight quotes, numbers as 0.1"
        raise BadInput(message) from None


def _resolve_function_path(config_path: Path, reference: str) -> str:
    """Prefix FILE.py:FUNCTION with the config's directory if FILE.py exists there.

    Any other `reference`, such as a built-in name, is returned unchanged.
    """
    prefixed = os.path.join(config_path.parent, reference)
    if is_user_function_name(reference) and os.path.exists(prefixed.rpartition(":")[0]):
        return prefixed
    return reference


def _get_legacy_defaults(header: "ResultHeader") -> dict[str, object]:
    """Return the defaults that have changed since a result was written, with their old values."""
    spec = header.spec
    defaults: dict[str, object] = {}
    if header.major_version < 2:
        defaults["no_skip"] = True
    if header.major_version < 3:
        varied_names = {*header.sweep_axes, *spec.get("schedule", ())}
        if "data" in spec and "bias_rate" not in varied_names:
            defaults["bias_rate"] = 0.0
        activation = spec.get("activation", spec.get("teacher"))
        had_default_r0 = spec["scenario"] == "committee" or activation == "square"
        has_several_units = "teacher_units" in varied_names or spec.get("teacher_units", 1) > 1
        if has_several_units and not had_default_r0 and "r0" not in varied_names:
            defaults["r0"] = 0.0
    return defaults


def _load_replay_options(path: Path) -> ParsedOptions:
    """Return the options that repeat the run of the result file at `path`."""
    from ..results.storage import open_result

    with open_result(path) as layout:
        header = layout.read_result([])
    header.spec = _get_legacy_defaults(header) | header.spec
    # A shard has the parameters of its own points only. Since release 4, its spec has the others.
    if not header.shard or header.major_version < 4:
        header.spec["point_defaults"] = header.get_point_defaults()
    options = parse_options(header.spec)
    options["stored_release"] = header.major_version
    return options


def _validate_replay(path: Path, stored: ParsedOptions, explicit: ParsedOptions) -> None:
    """Raise BadInput unless the result at `path` can be replayed with the `explicit` options."""
    if explicit.get("scenario", stored["scenario"]) != stored["scenario"]:
        raise BadInput(
            f"{path} specifies its complete model, so --scenario would change nothing; drop it"
        )
    for role in FUNCTION_OPTIONS:
        if role in explicit or role in explicit.get("sweep", {}):
            continue
        for name in get_swept_functions(stored, role) or [str(stored.get(role))]:
            if is_user_function_name(name):
                raise BadInput(
                    f"{path} was made with the {role} {name}. psim never runs code out of "
                    f"a result: give the {role} again, with --{role} FILE.py:FUNCTION"
                )
    if "students" in stored and "seed" not in stored and "seed" not in explicit:
        raise BadInput(f"{path} joins runs of several seeds; give --seed to run its model again")


def _changes_model(stored: ParsedOptions, explicit: ParsedOptions) -> bool:
    """Return whether the `explicit` options differ from the stored model, rather than repeat it.

    A replay has to repeat user-defined functions, so those are compared by name alone. Data is
    compared later, by its content.
    """
    if explicit.get("schedule"):
        return True
    for name in (explicit.keys() & PARAMETERS.keys()) - {"data"}:
        if not _is_same_value(name, explicit.get(name), stored.get(name)):
            return True
    return not all(
        _is_same_axis(name, raw_axis, stored.get("sweep", {}).get(name, ()))
        for name, raw_axis in explicit.get("sweep", {}).items()
    )


def _is_same_axis(name: str, raw_axis: object, stored_axis: object) -> bool:
    """Return whether the unparsed sweep `raw_axis` over `name` has the values of `stored_axis`."""
    try:
        if name not in CATEGORICAL_OPTIONS:
            raw_axis = parsing.parse_sweep_values(raw_axis, parsing.make_float_parser())
        values = parsing.parse_list(raw_axis, limits.MAX_SWEEP_POINTS)
        stored_values = parsing.parse_list(stored_axis, limits.MAX_SWEEP_POINTS)
    except ValueError:
        return False
    return len(values) == len(stored_values) and all(
        _is_same_value(name, *pair) for pair in zip(values, stored_values, strict=True)
    )


def _is_same_value(name: str, value: object, stored_value: object) -> bool:
    """Return whether two values of the option `name` are equal, ignoring a function's file."""
    if name in FUNCTION_OPTIONS:
        return _get_function_name(value) == _get_function_name(stored_value)
    return value == stored_value


def _get_function_name(function: object) -> str:
    """Return the name of a function, or of FILE.py:FUNCTION without its file."""
    return str(getattr(function, "__name__", function)).rpartition(":")[2]


def _merge_options(stored: ParsedOptions, explicit: ParsedOptions) -> ParsedOptions:
    """Return the `stored` options of a config, overridden by the `explicit` ones.

    An explicit value, sweep or schedule replaces the stored value, sweep and schedule of the same
    name, and also the stored options that are mutually exclusive with it.
    """
    stored = stored.copy()
    explicit_names = explicit.keys() - {*TABLE_OPTIONS}
    replaced_names = {*explicit_names, *explicit.get("sweep", {}), *explicit.get("schedule", {})}
    if _DATA_OPTIONS & explicit_names:
        stored["stored_data_hash"] = stored.get("data_hash")
        replaced_names.add("data_hash")
    if _changes_model(stored, explicit):
        replaced_names.add("point_defaults")
    for first_names, second_names in MUTUALLY_EXCLUSIVE_OPTIONS:
        if first_names & replaced_names:
            replaced_names |= second_names
        elif second_names & replaced_names:
            replaced_names |= first_names
            if "alphas" in first_names and "alphas" in stored:
                # A new grid covers the same range of α, unless alpha_max is explicit too.
                stored["alpha_max"] = stored["alphas"][-1]

    merged = drop_options(stored, replaced_names) | explicit
    replaced_entries = _find_replaced_entries(stored, explicit)
    for table in TABLE_OPTIONS:
        # The names in `set` are all parameters of a rule, which an option does not replace.
        dropped_names = replaced_entries.copy()
        if table != "set":
            dropped_names |= replaced_names - NAMES_ALLOWED_IN_RULES
        explicit_entries = explicit.get(table, {})
        merged[table] = {
            name: value
            for name, value in (stored.get(table, {}) | explicit_entries).items()
            if name in explicit_entries or name not in dropped_names
        }
    return merged


def _find_replaced_entries(stored: ParsedOptions, explicit: ParsedOptions) -> set[str]:
    """Return the names in the stored tables that an explicit table entry or rule makes obsolete."""
    names = {name for table in TABLE_OPTIONS for name in explicit.get(table, {})}
    # NAME also replaces RULE.NAME.
    names |= {name for name in stored.get("set", {}) if name.rpartition(".")[2] in names}
    swept_rules = get_swept_functions(explicit, "rule")
    if explicit.get("rule") in RULES or (
        swept_rules and all(rule in RULES for rule in swept_rules)
    ):
        # Built-in rules replace the stored rule, so its parameters are dropped with it.
        varied_names = {*stored.get("sweep", {}), *stored.get("schedule", {})}
        names |= {*stored.get("set", {})} | (varied_names - OPTIONS.keys())
    return names
