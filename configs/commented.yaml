# Every setting of GradGuard, at its default. Keep the lines that you change.
# Each check is `true` for its defaults, `false` for off, or a mapping as below.
trainer:
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args:
        # Reports a loss that is constant, or flat at a level that shows nothing was learned.
        constant_loss:
          # A logged name, or the attribute name of a torchmetrics metric, to watch instead of the loss.
          monitor: null
          # For how many batches the value must be constant.
          patience: 50

        # Reports parameters whose gradient is None or zero, and loss terms that have none.
        missing_gradients:
          # For how many batches it must be missing, unless a trace proves a cut; up to twice as many if there was one.
          patience: 50

        # Reports parameters that get a gradient but no update.
        stale_weights:
          # For how many batches the weights must stand still; twice as many if they once moved.
          patience: 30

        # Compares backward passes with float64 finite differences.
        gradcheck:
          # Submodules to probe, by name or glob: [encoder, "blocks.*.attn"].
          # With none, custom Functions and their callers are probed, and the other submodules in turn.
          modules: []
          # Each is probed in the first batch that calls it, and then at this interval.
          # With null: 1000, and submodules that are not named wait for room in the time budget.
          every_n_steps: null
          # Check second derivatives. With null: where training takes them through a custom Function.
          second_order: null
          # Also run torch.autograd.gradcheck itself, where the Jacobian fits the limits.
          exhaustive: false
          # A probe that takes longer is inconclusive.
          max_seconds: 30.0
          # A probe of more weights and inputs than this is inconclusive.
          max_elements: 20000000
          # The same limit for submodules that are not named.
          max_routine_elements: 1000000

        # Reports where the first NaN or Inf was born.
        non_finite:
          # Drop such an update and go on.
          skip_step: false

        # Reports vanishing and exploding gradients.
        gradient_scale:
          # For how many batches a gradient must be vanishingly small.
          patience: 60

        # Reports gradients that survive their optimizer's step, under manual optimization.
        uncleared_gradients:
          # How many steps it must survive.
          patience: 5

        # Reports a sample's output that depends on the other samples of its batch by mistake.
        batch_mixing:
          # The interval, after two early rounds. With null: 1000, as far as the time budget allows.
          every_n_steps: null
          # A test that takes longer is given up.
          max_seconds: 10.0

        # Reports predictions and targets that do not suit the loss.
        loss_inputs: true

        # Reports a rate that is too high or too low, a schedule on the wrong clock, and steps uphill.
        learning_rate: true

        # Reports initial weights and inputs whose size or sameness hinders learning.
        initial_scale: true

        # Reports batches that are sorted by class, or repeated.
        training_data: true

        # Reports wrong modes, validation inputs that are prepared otherwise, and scores that are stuck.
        evaluation: true

        # Reports weights that are lost in saving or resuming, change while frozen, or differ by rank.
        weight_integrity: true

        # Logs gradient histograms to TensorBoard.
        histograms:
          # Until this interval is first reached, they are written at steps 0, 10, 20, 40 and so on.
          every_n_steps: 500
          # A model with more parameter tensors gets histograms for this many, evenly spaced.
          max_parameters: 256

        # Your own checks: [{class_path: my_package.MyCheck, init_args: {limit: 3}}].
        extra_checks: []

        # Findings to drop, by code, glob or both: [constant-loss, "teacher.*", "wrong-gradient:quantizer"].
        # YAML needs quotes around a glob that starts with `*`.
        ignore: []

        # What a finding does besides being reported: warn (nothing), stop (end training) or raise (GradGuardError).
        action: warn
        # The lowest severity that triggers `action`: error or warning.
        action_on: error

        # How often gradients are read.
        every_n_steps: 1

        # Whether a step may be traced to find the line at fault, once for each suspicion.
        trace: true
        # Whether a batch that ends the run may be run once more to trace it.
        replay: true
        # Whether findings and the summary are shown in the terminal.
        verbose: true
