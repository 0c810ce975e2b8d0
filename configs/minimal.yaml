# GradGuard with its defaults. Write `callbacks+:` to add it to the callbacks of an earlier file.
trainer:
  callbacks:
    - class_path: lightning_gradguard.GradGuard
