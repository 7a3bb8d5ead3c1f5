"""Upper limits on the size of a configuration. docs/options.md lists them for users."""

MAX_N = 10**9
MAX_STUDENTS = 10**8
MAX_ALPHA = 1e9
MAX_RECORDED_POINTS = 10**5
MAX_SWEEP_POINTS = 10**5
MAX_SCHEDULE_STAGES = 10**4
MAX_UPDATES = 10**16  # examples times students, summed over the points of a sweep
MAX_SHARDS = 10**5
MAX_THREADS = 4096
MAX_SEED = 2**128 - 1
MAX_CONFIG_BYTES = 10**7
MAX_UNITS = 64  # also limits the number of classes
MAX_TASKS = 16
MAX_BATCH_SIZE = 10**9
MAX_CLUSTERS = 256
MAX_AXES = 256  # components of a cluster's centre, or teacher units summed over all tasks
MAX_FORMULA_LENGTH = 200  # characters
MAX_CONDITIONS = 16  # first-passage conditions
MAX_STATE_VARIABLES = 16  # of one learning rule
MAX_STORED_EXAMPLES = 2**31 - 1
MAX_TOTAL_STAGES = 10**7  # stages of all schedules times the points of a sweep
MAX_IGNORED_COLUMNS = 10**5
