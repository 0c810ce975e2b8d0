# The defaults of digits.py. A file given with --config that lists `callbacks` replaces this list.
trainer:
  max_epochs: 10
  devices: 1
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args:
        gradcheck:
          modules: [encoder]
