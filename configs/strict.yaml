# For CI and unattended jobs: the first warning or error ends the run with GradGuardError.
trainer:
  callbacks:
    - class_path: lightning_gradguard.GradGuard
      init_args:
        action: raise
        action_on: warning
        gradcheck:
          modules: [encoder] # name submodules of your own model here
          every_n_steps: 100
