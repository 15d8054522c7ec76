"""A history with one calibration for each period, from the labelled rows of a window before it."""

from collections.abc import Sequence
from dataclasses import replace

import polars as pl

from cp_frames._calibration.assembly import Assembler, validate_row_count
from cp_frames._calibration.dating import Dating
from cp_frames._calibration.formats.format_2 import write_format_columns
from cp_frames._calibration.history_arrays import (
    CARRIED_COLUMNS,
    HistoryArrays,
    create_missing_rows_error,
)
from cp_frames._calibration.settings import CalibrationOptions, Settings
from cp_frames._calibration.split import Strategy
from cp_frames._calibration.table import Calibration
from cp_frames._calibration.windows import Adaptation
from cp_frames._core.columns import select_column
from cp_frames._core.limits import validate_group_count, validate_table_size
from cp_frames._core.order_statistics import calibration_size
from cp_frames._core.periods import (
    align_times,
    create_null_time_error,
    find_time_index,
    list_periods,
)
from cp_frames.errors import InputError, Option


class RollingCalibration:
    """Maps rows and an earlier history to periods, where period t starts at `_starts[t]`."""

    def __init__(
        self, options: CalibrationOptions, strategy: Strategy, assembler: Assembler, dating: Dating
    ) -> None:
        if strategy.has_row_thresholds or strategy.sets_rows_aside or not strategy.uses_scores:
            raise create_rolling_error("weights, clustered classes or an uncalibrated method")
        if options.delta is not None and dating.learning_rate:
            raise InputError(
                "delta_with_adaptation",
                t"Adaptation would undo the margin of {'delta':option}. Drop it, or pass "
                t"{Option('learning_rate', 0)}.",
            )
        self._options, self._strategy, self._assembler = options, strategy, assembler
        self._dating, self._starts = dating, pl.Series()
        self._previous: pl.DataFrame | None = None

    def prepare_rows(
        self, frame: pl.LazyFrame, label: str
    ) -> tuple[pl.LazyFrame, dict[str, pl.Expr]]:
        """List the periods. Returns the labelled rows, and the expressions of their periods."""
        dating, schema = self._dating, frame.collect_schema()
        time, labels = select_column(dating.time), select_column(label)
        span = frame.select(first=time.min(), last=time.max(), has_null=time.has_nulls()).collect()
        if span["has_null"][0]:
            raise create_null_time_error(dating.time)
        validate_row_count(span["first"].count())
        first, last = span["first"], span["last"]
        if dating.previous is not None:
            instants = Calibration(dating.previous).instants
            self._previous = dating.previous.lazy().collect()
            if instants is None:
                raise _create_previous_error("valid_from", None, dating.time)
            instants = align_times(instants, dating.dtype, dating.time)
            first = pl.concat([first, instants.head(1)]).sort().head(1)
        self._starts = list_periods(first, last, dating.every or "day")
        is_labelled = labels.is_not_nan() if schema[label].is_float() else labels.is_not_null()
        frame, period = frame.filter(is_labelled), find_time_index(time, self._starts) - 1
        columns = {"_cp_period": period}
        if dating.label_time is not None:
            label_dtype = schema[dating.label_time]
            # A label with only a date may have arrived at the end of that day.
            starts = self._starts.dt.date() if label_dtype == pl.Date else self._starts
            starts = align_times(starts, label_dtype, dating.label_time)
            self._validate_label_times(frame)
            columns["_cp_known_from"] = find_time_index(select_column(dating.label_time), starts)
        return frame, columns

    def _validate_label_times(self, labelled: pl.LazyFrame) -> None:
        time_column, column = self._dating.time, self._dating.label_time or ""
        times, label_times = select_column(time_column), select_column(column)
        if pl.Date in (labelled.collect_schema()[column], self._dating.dtype):
            is_early = label_times.dt.date() < times.dt.date()
        else:
            is_early = label_times.cast(self._dating.dtype) < times
        invalid = labelled.filter(is_early.fill_null(True)).select(a=times, b=label_times)
        for time, label_time in invalid.head(1).collect().rows():
            raise InputError(
                "invalid_label_time",
                t"Column {column!r} holds {label_time} in a labelled row whose {time_column!r} is "
                t"{time}. Each label needs the time when it arrived, not before its row's time.",
            )

    def _validate_label_delays(self, periods: pl.Series, known_from: pl.Series) -> None:
        column, window = self._dating.label_time, self._dating.window
        is_late, is_pending = known_from - periods > window, known_from == len(self._starts)
        if is_late.any() and (is_late | is_pending).all():
            raise InputError(
                "labels_after_window",
                t"Every label arrives, by column {column!r}, after its row has left "
                t"{Option('window', window)}. Use a window longer than the label delay.",
            )

    def build_history(self, rows: pl.DataFrame, score: str, settings: Settings) -> pl.DataFrame:
        """The table for scored `rows` that have the columns of `prepare_rows`."""
        keys, layout = self._assembler.keys, settings.layout
        class_count = settings.strata_per_group
        previous = self._read_previous(settings)
        if previous is None and "_cp_known_from" in rows:
            self._validate_label_delays(rows["_cp_period"], rows["_cp_known_from"])
        groups = pl.DataFrame({"_cp_group": [0]})
        if keys:
            known = [rows.select(keys), *([] if previous is None else [previous.select(keys)])]
            groups = pl.concat(known).unique().sort(keys, nulls_last=True)
            groups = groups.with_columns(_cp_group=pl.int_range(pl.len()))
            validate_group_count(self._assembler.by, groups.height, rows.height)
        validate_table_size(
            groups.height * len(self._starts), class_count, len(self._options.alphas)
        )
        class_index = pl.lit(0)
        if self._strategy.has_class_strata:
            positions = layout.positions if layout.kind == "list" else range(class_count)
            class_index = pl.col("_cp_storage_index").replace_strict(positions, range(class_count))
        rows = _attach_groups(rows, groups, keys).with_columns(_cp_class=class_index)
        if previous is not None:
            previous = _attach_groups(previous, groups, keys)
        # The last stored period may have been calibrated before its predecessor was complete.
        first = 1 if previous is None else max(1, int(previous["_cp_period"].to_numpy().max()))
        shape = (groups.height, class_count, len(self._starts))
        arrays = HistoryArrays(rows, score, self._dating, shape, first)
        tables = []
        for alpha in self._options.alphas:
            stored = None if previous is None else previous.filter(pl.col("alpha") == alpha)
            adaptation = Adaptation(
                self._strategy.get_stratum_alpha(alpha),
                self._options.delta,
                self._dating.learning_rate or 0.0,
                self._dating.window or 0,
            )
            strata = arrays.compute_strata(adaptation, stored, pooled=bool(keys))
            tables.append(self._assemble_level(strata, groups, alpha, settings))
        history = pl.concat(tables)
        self._assembler.warn_of_small_strata(history.filter(valid_from=self._starts[-1]))
        if self._previous is None:
            return history
        kept = self._previous.select(
            select_column(name).cast(kind) for name, kind in history.schema.items()
        )
        kept = kept.filter(pl.col("valid_from") < self._starts[first])
        return pl.concat([kept, history]).sort("alpha", "valid_from", maintain_order=True)

    def _read_previous(self, settings: Settings) -> pl.DataFrame | None:
        """The earlier history's strata, with working keys, `_cp_class` and `_cp_period`."""
        if self._previous is None:
            return None
        if settings.per_class == "max" and settings.learning_rate:
            raise InputError(
                "previous_with_max",
                t"A history with {Option('per_class', 'max')} does not store each class's own "
                t"threshold, which adaptation needs. Omit {'previous':option} and pass all rows, "
                t"or use {Option('learning_rate', 0)}.",
            )
        calibration = Calibration(self._previous, settings.task)
        stored = calibration.settings
        comparable = replace(stored, layout=settings.layout, precision=settings.precision)
        pairs = {name: (value, getattr(settings, name)) for name, value in vars(comparable).items()}
        pairs["layout"] = (stored.layout.classes.to_list(), settings.layout.classes.to_list())
        pairs["alpha"] = ([level.alpha for level in calibration.levels], self._options.alphas)
        for name, (expected, actual) in pairs.items():
            if expected != actual:
                raise _create_previous_error(name, expected, actual)
        strata = pl.concat(level.strata for level in calibration.levels)
        dating, assembler = self._dating, self._assembler
        instants = pl.lit(align_times(strata["valid_from"], dating.dtype, dating.time))
        previous = strata.select(
            *(
                select_column(name).cast(assembler.schema[name]).alias(key)
                for name, key in zip(assembler.by, assembler.keys, strict=True)
            ),
            "alpha",
            *CARRIED_COLUMNS,
            _cp_class=pl.int_range(pl.len()) % settings.strata_per_group,
            _cp_period=find_time_index(instants, self._starts) - 1,
        )
        if pl.select((instants > self._starts[-1]).any()).item():
            raise create_missing_rows_error(dating)
        return previous

    def _assemble_level(
        self, strata: pl.DataFrame, groups: pl.DataFrame, alpha: float, settings: Settings
    ) -> pl.DataFrame:
        assembler, strategy = self._assembler, self._strategy
        if not strata.height:
            validate_row_count(0)
        required_count = calibration_size(
            strategy.get_stratum_alpha(alpha), delta=self._options.delta
        )
        classes = pl.lit(settings.layout.classes).gather("_cp_class")
        block_sizes = strata["_cp_period"].rle().struct.field("len").to_list()
        columns = {
            **{
                name: groups[key].gather(strata["_cp_group"])
                for name, key in zip(assembler.by, assembler.keys, strict=True)
            },
            **{name: pl.col(name) for name in strata.columns if name in assembler.schema},
            **({"for_class": classes} if strategy.has_class_strata else {}),
            "valid_from": self._starts.gather(strata["_cp_period"]),
            "alpha": pl.lit(alpha),
            "threshold": strategy.complete_thresholds(["_cp_period", "_cp_group"]),
            "cp_rows_needed": pl.when(pl.col("n_cal") < required_count).then(required_count),
            **write_format_columns(settings, *block_sizes),
        }
        if "cp_pooled" in strata and strategy.has_class_strata:
            pooled = strata.select("_cp_period", threshold="cp_pooled")
            columns["cp_pooled"] = pooled.select(
                strategy.complete_thresholds(["_cp_period"])
            ).to_series()
        return strata.select(
            columns.get(name, pl.lit(None)).cast(dtype).alias(name)
            for name, dtype in assembler.schema.items()
        )


def create_rolling_error(feature: str) -> InputError:
    return InputError(
        "unsupported_in_window",
        t"A rolling history ({'window':option}) cannot use {feature}. Drop that, or date each "
        t"calibration with {'valid_from':option} and stack them.",
    )


def _create_previous_error(setting: str, expected: object, actual: object) -> InputError:
    return InputError(
        "previous_differs",
        t"The history in {'previous':option} has {setting}={expected!r}, and this call "
        t"{actual!r}. Pass the options that built it, or start a new history.",
    )


def _attach_groups(rows: pl.DataFrame, groups: pl.DataFrame, keys: Sequence[str]) -> pl.DataFrame:
    if not keys:
        return rows.with_columns(_cp_group=pl.lit(0, pl.Int64))
    return rows.join(groups, on=keys, how="left", nulls_equal=True).drop(keys)
