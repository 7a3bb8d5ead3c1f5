"""The selection of an engine for models with mini-batches, momentum or averaging."""

from helpers import build_options, resolve_options

from perceptron_sim.engines.selection import select_engine


def test_optimizer_options_select_the_general_engine_without_skipping():
    for optimizer_options in ({"batch": 2}, {"momentum": 0.1}, {"average": 1}):
        for inputs in ("binary", "gaussian"):
            options = build_options(rule="perceptron", inputs=inputs, **optimizer_options)
            configuration = resolve_options(**options)
            model = configuration.models[0]
            engine = select_engine(configuration.engine, model)
            assert "General" in engine.__name__
            assert not engine.get_kernel_shape(model, True).uses_skipping


def test_default_engine_is_weights_where_the_overlap_engine_is_not_exact():
    options = {"scenario": "committee", "batch": 5, "momentum": 0.5}
    assert [resolve_options(**options, n=n).engine for n in (7, 8)] == ["weights", "overlaps"]
    assert resolve_options(scenario="weight-noise", inputs="gaussian", batch=5).engine == "weights"
