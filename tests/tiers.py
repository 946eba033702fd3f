"""Which tests `make test` and `make test-jax` leave out. conftest.py marks them by these lists.

Every test runs on TensorFlow, under `make test` or `make test-slow`. An entry is the start of a
test's path below tests/: a folder, a file, or `file::function`. A test that no entry names is
quick, and runs on both backends.
"""

# `make test` leaves these out: they train for long, or start processes. A test may also carry the
# marker `slow` itself.
SLOW = (
    "backends/test_shapes.py",
    "examples/",
    "strategies/test_projections.py::test_a_step_on_a_cell_is_much_nearer",
    "graph/test_families.py",
    "graph/test_lora.py",
    "graph/test_quantization.py::test_binary_weights_find_the_signs",
    "graph/test_shortcuts.py::test_a_network_that_takes_a_derivative",
    "graph/test_shortcuts.py::test_the_defaults_solve_a_differential_equation",
    "hub/",
    "objectives/test_failures.py",
    "objectives/test_fitness.py::test_flat_scores_train",
    "objectives/test_random_functions.py",
    "objectives/test_shares.py::test_a_huge_offset",
    "objectives/test_shares.py::test_f1_recovers",
    "objectives/test_solves.py",
    "sampling/test_adaptation.py",
    "saving/test_saving.py",
    "saving/test_upgrade.py",
    "scaling/",
    "simulation/test_layers.py",
    "simulation/test_normalization.py",
    "simulation/test_workers.py",
    "strategies/test_hybrid.py::test_the_layer_before",
    "strategies/test_layerwise.py",
    "strategies/test_local_heads.py",
    "strategies/test_feedback.py",
    "strategies/test_own_strategy.py::test_the_manuals_example",
    "strategies/test_sep_cma.py",
    "swarm/test_blending.py",
    "test_benchmarks.py",
    "test_changes.py",
    "test_docs.py",
    "test_dtypes.py",
    "test_frozen.py",
    "test_large.py",
    "test_memory.py",
    "test_scales.py",
)

# These files start first, so that neither core is left alone with a long one at the end.
LONGEST_FIRST = (
    "graph/test_families.py",
    "test_breadth.py",
    "objectives/test_solves.py",
    "scaling/test_accelerator.py",
    "scaling/test_devices.py",
    "strategies/test_contract.py",
    "test_scales.py",
    "saving/test_saving.py",
    "scaling/test_ray.py",
    "test_docs.py",
    "examples/test_images.py",
    "strategies/test_feedback.py",
    "strategies/test_layerwise.py",
    "strategies/test_local_heads.py",
    "objectives/test_fitness.py",
    "test_model.py",
    "test_layers.py",
    "simulation/test_rollout.py",
    "test_limits.py",
    "strategies/test_hybrid.py",
)

# The next three lists give the marker `once`, which `make test-jax` leaves out. Where several name
# a test, the earliest holds. `KERAS_BACKEND=jax pytest` still runs everything.

NOT_ON_JAX = (
    # No backend takes part: readers of files, command lines, the layout and plain NumPy.
    "examples/test_finetune.py",
    "examples/test_images.py",
    "examples/test_others.py::test_the_trap_stops",
    "scaling/test_gpu_command.py::test_make_installs",
    "test_api.py",
    "test_benchmarks.py",
    "test_helpers.py",
    "test_layout.py::test_only_the_model",
    # Ray and the workers' plumbing. On JAX, simulation/test_workers.py plays a policy in workers.
    "objectives/test_solves.py::test_a_solve_that_runs_out_of_time",
    "scaling/test_ray.py",
    "test_changes.py::test_a_worker_takes_over",
    # These do run a step, but ask how well a method learns, which is the same mathematics on both
    # backends. On JAX, other tests of the same file or strategy run that step.
    "examples/test_others.py::test_feature_selection",
    "examples/test_paths.py",
    "test_limits.py::test_precision_holds",
    "examples/test_others.py::test_gym_policy_records_a_gif",
    "examples/test_others.py::test_gym_policy_stops_at_its_goal",
    "objectives/test_shares.py::test_a_huge_offset",
    "objectives/test_solves.py::test_outputs_and_costs_in_the_hundreds",
    "objectives/test_solves.py::test_the_noise_grows",
    "objectives/test_solves.py::test_the_noise_narrows",
    "simulation/test_normalization.py::test_one_stray_observation",
    "strategies/test_local_heads.py::test_a_block_does_not_fade",
    "strategies/test_sep_cma.py::test_it_solves_an_ellipsoid",
    "swarm/test_blending.py::test_the_default_swarm_recovers",
    "test_docs.py::test_the_programs_on_decisions",
    "test_docs.py::test_the_published_",
    "test_docs.py::test_the_tutorials_program",
    "test_recipes.py",
    "test_scales.py::test_a_light_head",
    "test_scales.py::test_an_autoencoder",
    "test_scales.py::test_local_heads_reach",
    "test_scales.py::test_the_noise_of_a_layer",
)

# JAX runs the cases whose id holds one of these words.
EVERY_CASE = ("",)
CASES_ON_JAX = {
    # Between them, these three run every family of layer.
    "graph/test_families.py::test_the_mean_update_under_sgd": (
        "conv_2d",
        "normalisations",
        "attention",
        "kinds_of_cell",
        "dense_inside_loops",
        "tied_and_subclassed",
    ),
    "graph/test_families.py::test_the_defaults_update": ("conv_1d", "masked_rnn", "altered_dense"),
    "graph/test_families.py::test_open_es_scores": (
        "conv_3d_and_groups",
        "batch_norm_after_the_first",
        "shared_layer_and_skip",
        "rows_that_are_not_examples",
        "penalties",
    ),
    "graph/test_families.py::test_mixed_precision": EVERY_CASE,
    "graph/test_shortcuts.py::test_a_network_that_takes_a_derivative": ("PerExampleES",),
    "objectives/test_fitness.py::test_a_bad_fitness": EVERY_CASE,
    "objectives/test_fitness.py::test_every_kind_of_fitness": EVERY_CASE,
    "objectives/test_fitness.py::test_the_fitnesss_own_error": EVERY_CASE,
    # The plan for a GPU, and several devices: one strategy for each way of running candidates.
    "scaling/test_accelerator.py::test_the_step_suits_a_gpu": (
        "OpenES",
        "PerExampleES",
        "Layerwise",
        "LocalHeads",
        "RandomWalk",
        "NoisyBackprop",
    ),
    "scaling/test_devices.py::test_steps_equal_those_of_one_device": (
        "-4",
        "local_heads",
        "noisy_backprop",
        "hybrid",
        "swarm",
    ),
    "strategies/test_contract.py::test_every_strategy_converges": EVERY_CASE,
    "strategies/test_contract.py::test_the_mean_estimate": EVERY_CASE,
    "strategies/test_layerwise.py::test_a_perturbation_equals": EVERY_CASE,
    "strategies/test_feedback.py::test_a_matrix_that_has_settled": (
        "normalised",
        "separable",
        "embedding",
        "an image",
    ),
    "strategies/test_feedback.py::test_matrices_learn_from_batches": EVERY_CASE,
    "test_breadth.py": ("two_towers", "infeasible", "inventory"),
    "test_docs.py::test_every_fit_learns": EVERY_CASE,
    "test_dtypes.py::test_the_loss_falls": ("PerExampleES", "Layerwise-float16", "OpenES"),
    "test_layers.py::test_it_trains_as_the_same_function": EVERY_CASE,
    "test_scales.py::test_targets_of_any_size": ("1000",),
}

# JAX runs every test function here, but only one case of each: that of the default strategy if it
# has one, and else the first. The cases differ in code that both backends share.
ONE_CASE_ON_JAX = (
    "examples/test_decisions.py",
    "strategies/test_projections.py",
    "graph/test_ends.py",
    "graph/test_families.py",
    "graph/test_lora.py::test_a_saved_network",
    "graph/test_lora.py::test_lora_learns",
    "graph/test_quantization.py",
    "graph/test_shortcuts.py",
    "objectives/test_failures.py::test_a_swarm_learns",
    "objectives/test_fitness.py",
    "objectives/test_loss.py",
    "objectives/test_shares.py",
    "objectives/test_solves.py",
    "sampling/test_adaptation.py",
    "simulation/test_black_box.py::test_a_constant_score",
    "simulation/test_black_box.py::test_a_swarm_keeps",
    "simulation/test_black_box.py::test_the_estimate_follows",
    "simulation/test_layers.py::test_a_simulator_sees",
    "simulation/test_normalization.py::test_the_network_and_its_file",
    "simulation/test_scores.py::test_an_offset",
    "sources/",
    "strategies/test_contract.py",
    "strategies/test_estimates.py",
    "strategies/test_layerwise.py",
    "strategies/test_feedback.py",
    "test_docs.py",
    "test_frozen.py",
    "test_limits.py",
    "simulation/test_rollout.py",
    "strategies/test_cma_es.py",
    "strategies/test_hybrid.py::test_a_probed_score",
    "strategies/test_hybrid.py::test_mixed_precision",
    "test_interrupts.py",
    "test_stateful.py",
)
