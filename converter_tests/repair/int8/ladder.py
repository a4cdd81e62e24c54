"""The remedies, cheapest first. It offers the files that are worth a verdict, and knows nothing of that verdict."""

import contextlib
import functools
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from torch import fx

from ...core.artifact import Precision
from ...core.errors import OutOfTime, UsageError, describe
from ...core.result import Remedy, RemedyKind
from ...targets.protocols import Tunable
from .correction import corrected
from .equalisation import equalised, note_floors, without_leaky_relus
from .files import FloatFile
from .network import ModelOperator
from .noise import Rounding, to_dynamic_int8, to_float16, to_int8
from .rounding import Rounded, rounded_weights
from .trials import NO_RESULT, Bench, Calibrated, Candidate, NotEqual, Plan

_CLEAN = 40.0  # dB. A file with so little noise gets its verdict before any costlier remedy is tried
_HOPELESS = 4.0  # dB. One with more is not worth a verdict
_WORST = -100.0  # dB, which stands for no result
_HALF = 3.0  # dB, which take away half of the noise
_GAIN = 0.3  # dB that a remedy must win to stay in the file
_WORTH_A_VERDICT = 1.5  # dB over the file that last failed
_LEFT = (1 / 3, 1 / 10, 1 / 30, 1 / 100, 0.0)  # of the noise, after each step of widening
_MOST_IN_FLOAT = 0.5  # of the multiply-adds. With more, the file is hardly a quantized one
_EACH = 0.002  # of the multiply-adds, which any operator is taken to cost: even a light one has its casts


@dataclass(frozen=True)
class _Source:
    """Noise that goes away if all these operators are wide."""

    noise: float
    origins: frozenset[ModelOperator]


class Ladder:
    def __init__(
        self,
        bench: Bench,
        plain: FloatFile,
        failing: float,
        kept: frozenset[ModelOperator],
        keep: Callable[[Candidate], None],
    ) -> None:
        """`failing` is the plain file's SNR. `kept` stay in float. `keep` is told of each best file so far."""
        self._bench = bench
        self._keep = keep
        self._start = Candidate(Plan(Calibrated(plain), in_float=kept), None, failing)
        self._rounded: dict[fx.Node, Rounded] = {}
        self.best = self._start
        self.noise_by_node: dict[fx.Node, float] = {}
        self.notes: list[str] = []

    def offers(self) -> Iterator[Candidate]:
        """Yield files with ever less noise, and at ever greater cost."""
        offered = None
        for trial in self._trials():
            is_better = offered is None or trial.snr >= offered.snr + _WORTH_A_VERDICT
            if trial.artifact and trial.snr >= _HOPELESS and is_better:
                offered = self.best = trial
                yield offered

    def _trials(self) -> Iterator[Candidate]:
        tools = self._bench.tools
        base = self._start
        if tools.precision is Precision.INT8:
            for remedy in (self._with_ranges, self._with_equal_channels, self._with_rounded_weights):
                with self._unless_it_fails():
                    base = remedy(base)
                if base.snr >= _CLEAN:
                    yield base
            yield self.best
            if base.artifact is None:
                return
            with self._unless_it_fails():
                base = self._with_steps_in_float(base)
            yield self.best
        self.noise_by_node = self._bench.reference.noise_by_node(base.plan.form.file.network, self._roundings(base))
        # Wider operators would not make the errors that this corrects, so they start from `base`.
        if base.plan.weights and base.snr >= _HOPELESS:
            with self._unless_it_fails():
                plan = corrected(self._bench, base, self._rounded, self.noise_by_node)
                self._after(base, RemedyKind.CORRECTION, plan)
            yield self.best
        if self._has_int16:
            yield from self._widened(base, RemedyKind.INT16)
        yield from self._widened(base, RemedyKind.FLOAT)

    @contextlib.contextmanager
    def _unless_it_fails(self) -> Iterator[None]:
        """A converter may refuse another form of a model, or get it wrong. The later remedies then do without it."""
        try:
            yield
        except (UsageError, OutOfTime):
            raise
        except Exception as error:
            traceback.print_exc()
            self.notes.append(f"a remedy was left out: {describe(error)}")

    def _after(self, base: Candidate, kind: RemedyKind, plan: Plan, detail: str = "") -> Candidate:
        """Try a plan that adds one remedy to `base`."""
        return self._noted(base, kind, self._bench.trial(plan), detail)

    def _noted(self, base: Candidate, kind: RemedyKind, trial: Candidate, detail: str) -> Candidate:
        trial = replace(trial, remedies=(*base.remedies, Remedy(kind, _tenths(base.snr), _tenths(trial.snr), detail)))
        if trial.artifact and (self.best.artifact is None or trial.snr >= self.best.snr + _GAIN):
            self.best = trial
            self._keep(trial)
        return trial

    # The remedies that leave the whole file in 8 bits.

    def _with_ranges(self, base: Candidate) -> Candidate:
        file = base.plan.form.file
        note_floors(file.network)
        form = self._bench.calibrated(file)
        detail = "the operators that touch a mask stay in float" if file.masked else ""
        return self._after(base, RemedyKind.RANGES, replace(base.plan, form=form), detail)

    def _with_equal_channels(self, base: Candidate) -> Candidate:
        bench = self._bench
        leaky = self._left_in_float(base) - base.plan.in_float

        def proven(is_rough: bool) -> FloatFile:
            bench.check_time()
            network = equalised(base.plan.form.file.network, bench.samples, bench.reference, is_rough)
            return bench.proven(bench.convert(without_leaky_relus(network, leaky)))

        try:
            file = proven(is_rough=False)
        except NotEqual as error:  # a model may amplify even the rounding of its scaled weights
            print(error)
            file = proven(is_rough=True)
        form = bench.calibrated(file)
        return _unless_worse(self._after(base, RemedyKind.EQUALISATION, replace(base.plan, form=form)), base)

    def _with_rounded_weights(self, base: Candidate) -> Candidate:
        self._bench.check_time()
        file = base.plan.form.file
        self._rounded = rounded_weights(file.network, self._bench.samples)
        weights = file.in_own_terms(self._rounded)
        for name in file.names_of(self._left_in_float(base)):
            weights.pop(name, None)
        return _unless_worse(self._after(base, RemedyKind.ROUNDING, replace(base.plan, weights=weights)), base)

    def _left_in_float(self, trial: Candidate) -> frozenset[ModelOperator]:
        if trial.artifact is None:
            return frozenset()
        return trial.plan.form.file.left_in_float(self._bench.tools.inspector.read_graph(trial.artifact.path, ""))

    def share_in_integers(self, trial: Candidate) -> float:
        file = trial.plan.form.file
        return 1 - file.share_of(self._left_in_float(trial) | trial.plan.in_float | file.masked)

    # The remedies that give some operators more bits.

    @property
    def _has_int16(self) -> bool:
        tools = self._bench.tools
        return tools.precision is Precision.INT8 and isinstance(tools.quantizer, Tunable) and tools.quantizer.HAS_INT16

    def _with_steps_in_float(self, base: Candidate) -> Candidate:
        """No other remedy helps while most of the noise is from steps, as of a layer norm, that need floats."""
        for own in _in_steps(base.plan):
            trial = self._bench.trial(_plan_with(base.plan, RemedyKind.FLOAT, own))
            if trial.snr < base.snr + _HALF:
                continue
            widened = _plan_with(base.plan, RemedyKind.INT16, own)
            if not self._has_int16 or trial.snr >= self._bench.trial(widened).snr + _WORTH_A_VERDICT:
                base = self._noted(base, RemedyKind.FLOAT, trial, _in_words(own, base.plan.form.file))
        return base

    def _roundings(self, base: Candidate) -> dict[fx.Node, Rounding]:
        form = base.plan.form
        precision = self._bench.tools.precision
        if precision is Precision.INT8:
            return {node: to_int8(limits) for node, limits in form.node_ranges.items()}
        if precision is Precision.FP16:
            return dict.fromkeys(form.file.twins.values(), to_float16)
        return {layer.input: to_dynamic_int8 for layer in form.file.network.layers()}

    def _widened(self, base: Candidate, kind: RemedyKind) -> Iterator[Candidate]:
        file = base.plan.form.file
        plan_for = functools.partial(_plan_with, base.plan, kind)
        sources = []
        for keys, origins in file.shared_scales():
            nodes = {file.twins[key] for key in keys if key in file.twins}
            sources.append(_Source(sum(self.noise_by_node.get(node, 0.0) for node in nodes), frozenset(origins)))
        sources += self._hidden_sources(_in_steps(base.plan), plan_for)
        most = _MOST_IN_FLOAT if kind is RemedyKind.FLOAT else 1.0
        for chosen in _growing(sources, file.share_of, most):
            yield self._after(base, kind, plan_for(chosen), _in_words(chosen, file))

    def _hidden_sources(
        self, kinds: Sequence[frozenset[ModelOperator]], plan_for: Callable[[frozenset[ModelOperator]], Plan]
    ) -> Iterator[_Source]:
        """What a converter splits into steps, as it does a layer norm, rounds where PyTorch has no tensor to show it.

        So the noise of each such kind of operator is measured in a real file.
        """
        if not kinds:
            return
        everything = frozenset().union(*kinds)
        without = self._bench.trial(plan_for(everything)).snr
        for own in kinds if without > NO_RESULT else ():
            snr = max(self._bench.trial(plan_for(everything - own)).snr, _WORST)
            yield _Source(max(10 ** (-snr / 10) - 10 ** (-without / 10), 0.0), own)


def _in_steps(plan: Plan) -> list[frozenset[ModelOperator]]:
    """Return, by kind, the light operators that the file computes in several quantized steps."""
    file = plan.form.file
    kinds = (
        frozenset(one for one in own - plan.in_float if not file.share_of([one])) for own in file.in_steps().values()
    )
    return list(filter(None, kinds))


def _plan_with(plan: Plan, kind: RemedyKind, wide: frozenset[ModelOperator]) -> Plan:
    if kind is RemedyKind.INT16:
        return replace(plan, in_int16=wide - plan.in_float)
    return replace(plan, in_float=wide | plan.in_float)


def _growing(
    sources: Sequence[_Source], share_of: Callable[[Collection[ModelOperator]], float], most: float
) -> Iterator[frozenset[ModelOperator]]:
    """Yield ever larger sets of operators. Each takes away most of the noise that is left, as cheaply as it can."""
    shares = {origin: share_of([origin]) for source in sources for origin in source.origins}
    total = sum(source.noise for source in sources)
    chosen = yielded = frozenset[ModelOperator]()

    def worth(source: _Source) -> float:
        return source.noise / sum(shares[origin] + _EACH for origin in source.origins - chosen)

    for share_left in _LEFT:
        while True:
            left = [source for source in sources if source.noise and not source.origins <= chosen]
            affordable = [one for one in left if sum(shares[origin] for origin in one.origins | chosen) <= most + 1e-6]
            if not affordable or sum(source.noise for source in left) <= share_left * total:
                break
            chosen |= max(affordable, key=worth).origins
        if chosen != yielded:
            yielded = chosen
            yield chosen


def _unless_worse(trial: Candidate, base: Candidate) -> Candidate:
    """Return the one to build on. Other noise may hide what a remedy wins, until that too has been remedied."""
    is_drowned = all(NO_RESULT < one.snr < 2 * _HOPELESS for one in (trial, base))
    return trial if is_drowned or trial.snr >= base.snr - _WORTH_A_VERDICT else base


def _tenths(snr: float) -> float | None:
    return None if snr == NO_RESULT else round(snr, 1)


def _in_words(origins: Collection[ModelOperator], file: FloatFile) -> str:
    kinds = Counter(file.representative(origin).kind for origin in origins if origin in file.members)
    listed = ", ".join(
        f"{kind} x{count}" for kind, count in sorted(kinds.items(), key=lambda one: (-one[1], one[0]))[:4]
    )
    return f"{len(origins)} of the model's operators, with {file.share_of(origins):.1%} of the multiply-adds: {listed}"
