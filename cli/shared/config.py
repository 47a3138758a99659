"""`--config`: a YAML file of defaults, which then pass through each flag's own checks."""

from pathlib import Path

import typer

from tllm.ops.core.errors import InputError, refuse_all, suggestion


def apply_config(context: typer.Context, path: Path | None) -> Path | None:
    if path is not None and not context.resilient_parsing:
        from tllm.cli.shared.output import show_error

        try:
            context.default_map = _defaults(context, path)
        except InputError as error:
            show_error(str(error))
            raise typer.Exit(error.exit_status) from None
    return path


def _defaults(context: typer.Context, path: Path) -> dict[str, object]:
    from tllm.ops.core.data.formats import Problem, field_name, yaml_rows
    from tllm.ops.core.storage.text_files import decode, read_bytes

    documents = list(yaml_rows(decode(read_bytes(path), str(path))))
    refuse_all([f"{path}:{n}: {row.cause}" for n, row in documents if isinstance(row, Problem)])
    content = documents[0][1] if documents else {}
    if len(documents) > 1 or not isinstance(content, dict):
        raise InputError(f"{path}: expected one line of the form `flag: value` for each flag.")
    flags = {field_name(flag.opts[0].lstrip("-")): flag for flag in context.command.params}
    del flags["config"]
    defaults: dict[str, object] = {}
    problems = []
    for key, value in content.items():
        name = field_name(key.lstrip("-"))
        if name not in flags:
            problems.append(f"{path}: unknown key '{key}'. {suggestion(name, flags)}")
            continue
        flag = flags[name]
        items = value if isinstance(value, list) else [value]
        if not all(isinstance(item, str) for item in items):
            problems.append(f"{path}: '{key}' takes a plain value or a list of them.")
        elif value not in ("", "null", "~"):
            defaults[str(flag.name)] = items if flag.multiple else ",".join(items)
            try:
                flag.process_value(context, defaults[str(flag.name)])
            except typer.BadParameter as error:
                problems.append(f"{path}: '{key}': {error.message}")
    refuse_all(problems)
    return defaults
