"""Few-shot learning: sources of tasks, and meta-training on them into a run folder.

To add a kind of task, extend `TaskSource` and `Tasks` of the module `tasks`, and register the
source with `@TASK_SOURCES.register("name")`. The module `sources.sinusoids` is the shortest
example. Models and algorithms are registered likewise, in `networks` and `algorithms`.
"""
