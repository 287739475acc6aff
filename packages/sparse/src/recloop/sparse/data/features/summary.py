"""The column roles of a spec, as a console table and as editable TOML settings."""

import tomli_w

from recloop.sparse.data.features.encoders import IdFeature, NumberFeature
from recloop.sparse.data.features.spec import FeatureSpec
from recloop.sparse.data.settings import DataSettings

_MAX_NAME_WIDTH = 30

type _TableRow = tuple[str, str, str]  # column, role, details


def _describe_numeric_feature(feature: NumberFeature) -> _TableRow:
    details = [f"{len(feature.edges) + 1} buckets"] if feature.edges else []
    details.extend(feature.cycles)
    return feature.name, "time" if feature.is_time else "number", ", ".join(details)


def _describe_id_feature(feature: IdFeature) -> _TableRow:
    if feature.shared_table:
        details = f"shares the table of {feature.shared_table!r}"
    elif feature.hash_rows:
        details = f"{feature.hash_rows:,} hash buckets"
    else:
        details = f"vocabulary of {len(feature.vocabulary):,}"
    if feature.separator:
        details += f", separated by {feature.separator!r}"
    return feature.name, "list" if feature.is_list else "category", details


def format_roles_table(spec: FeatureSpec) -> str:
    """Return an aligned table of every column's role and encoding."""
    rows = [("column", "role", "")]
    rows += [(name, "label", "") for name in spec.settings.labels]
    if spec.settings.weight:
        rows.append((spec.settings.weight, "weight", ""))
    rows += map(_describe_numeric_feature, spec.numeric_features)
    rows += map(_describe_id_feature, spec.ids)
    rows += [(name, "excluded", reason) for name, reason in spec.left_out.items()]
    rows = [
        (name if name.isprintable() else repr(name), role, details) for name, role, details in rows
    ]
    name_width = min(max(len(name) for name, _, _ in rows), _MAX_NAME_WIDTH)
    lines = [f"  {name:<{name_width}}  {role:<8}  {details}" for name, role, details in rows]
    return "\n".join(line.rstrip() for line in lines)


def apply_inferred_roles(spec: FeatureSpec) -> DataSettings:
    """Return `spec.settings` with explicit roles. Typed lists are omitted from `lists`."""
    roles = spec.roles
    explicit_roles = {
        "numeric": roles.numeric,
        "times": roles.times,
        "categorical": roles.categorical,
        "lists": {name: separator for name, separator in roles.lists.items() if separator},
        "ignore": [name for name in roles.excluded if name],
    }
    return DataSettings.load(spec.settings.model_dump() | explicit_roles)


def format_roles_toml(spec: FeatureSpec) -> str:
    """Return the contents of roles.toml, which `--config` accepts."""
    data = apply_inferred_roles(spec).model_dump(mode="json", exclude_defaults=True)
    hint = "# Move a column to another role, then train a new run with --config and this file.\n"
    return hint + tomli_w.dumps({"data": data})
