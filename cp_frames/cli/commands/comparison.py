"""The command that compares methods and recommends one."""

import shlex
from typing import Annotated, Any

import polars as pl

import cp_frames as cp
from cp_frames._classification.recommendation import Configuration
from cp_frames._io.locations import resolve_input
from cp_frames._io.writing import resolve_output, write_table
from cp_frames._regression.inputs import METHOD_ROLES
from cp_frames.cli import options
from cp_frames.cli.inputs import open_labelled_numbers, open_labelled_rows
from cp_frames.cli.options import ReadOptions, StringList, define_option, split_items
from cp_frames.cli.tables import print_table
from cp_frames.cli.terminal import Terminal

_NEEDS = "smallest, fixed_size or adaptive predictions; a guarantee per_group or per_class."


def run_compare(
    terminal: Terminal,
    source: options.Source,
    label: options.Label,
    model: options.LabelledLayoutOptions,
    regressor: options.IntervalColumnOptions,
    reading: ReadOptions,
    need: Annotated[StringList, define_option(_NEEDS, "NEEDS")] = None,
    by: Annotated[StringList, define_option("The columns of the known groups.", "COLUMNS")] = None,
    alpha: Annotated[float, define_option("The miscoverage rate.")] = 0.1,
    methods: Annotated[
        StringList, define_option("The methods to try. Default: all.", "NAMES")
    ] = None,
    splits: Annotated[int, define_option("The number of random splits.")] = 5,
    seed: Annotated[int, define_option("Seeds the splits.")] = 0,
    min_rows: Annotated[
        int, define_option("Smaller groups and classes do not count as worst.")
    ] = 10,
    allow_worse_than_chance: options.AllowWorseThanChance = False,
    out: options.OptionalOut = None,
) -> None:
    """Measure each method on held-out rows, and recommend one."""
    location, groups = resolve_input(source), split_items(by) or []
    target = None if out is None else resolve_output(out, [location])
    with terminal.show_progress("Comparing"):
        if is_regression := any(vars(regressor).values()):
            reader = open_labelled_numbers(location, reading, regressor, label, groups)
            layout: dict[str, Any] = {
                "probs": split_items(model.probs),
                "classes": split_items(model.classes),
            }
            layout |= {"prefix": model.prefix or "", "transform": model.transform}
        else:
            reader, layout = open_labelled_rows(location, reading, model, label, groups)
        shared_options: dict[str, Any] = {
            "need": split_items(need),
            "by": groups,
            "alpha": alpha,
            **layout,
            **vars(regressor),
        }
        shared_options["allow_worse_than_chance"] = allow_worse_than_chance
        trial_options: dict[str, Any] = {
            "methods": split_items(methods),
            "splits": splits,
            "seed": seed,
        }
        rows = reader.build_frame()
        table = cp.compare(
            rows, label, min_rows=min_rows, **shared_options, **trial_options
        ).collect()
        if is_regression:
            recommended = _format_interval_options(table, regressor, groups, alpha)
        else:
            configuration = cp.recommend(rows, label, **shared_options).configuration
            recommended = _format_calibrate_options(configuration, alpha)
    if target is not None:
        write_table(table.lazy(), target, spreadsheet=True)
    worst = [f"worst_{scope}_coverage" for scope in ("group", "class", "size")]
    optional = ["guarantee", *worst, "worst_group", "worst_class"]
    print_table(
        terminal,
        table,
        ["name", "coverage", "mean_width" if is_regression else "mean_size"],
        optional,
        0,
    )
    if model.transform:
        recommended += ["--transform", model.transform]
    if allow_worse_than_chance:
        recommended.append("--allow-worse-than-chance")
    reason = table.filter(pl.col("recommended"))["reason"].item()
    message = f"Calibrate with: {shlex.join(recommended)}\n{reason}"
    terminal.finish(message, recommended=recommended, out=out, rows=table)


def _format_interval_options(
    table: pl.DataFrame, regressor: options.IntervalColumnOptions, by: list[str], alpha: float
) -> list[str]:
    method, is_grouped = table.filter("recommended").select("method", "by_group").row(0)
    arguments = ["--method", method, "--alpha", str(alpha)]
    for role in METHOD_ROLES[method]:
        arguments += [f"--{role}", getattr(regressor, role)]
    return [*arguments, "--by", options.join_items(by)] if is_grouped else arguments


def _format_calibrate_options(configuration: Configuration, alpha: float) -> list[str]:
    arguments = ["--method", configuration.method, "--alpha", str(alpha)]
    if ties := configuration.options.get("ties"):
        arguments += ["--ties", ties]
    if configuration.by:
        arguments += ["--by", options.join_items(configuration.by)]
    if isinstance(configuration.per_class, str):
        return [*arguments, "--per-class-mode", configuration.per_class]
    return [*arguments, "--per-class"] if configuration.per_class else arguments
