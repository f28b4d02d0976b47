"""The loader's workers and prefetch depth."""

from trainfeed.loader.autosize import LoaderBudget, choose

MIB, GIB = 2**20, 2**30


def budget(memory=200 * GIB, shared_memory=100 * GIB, files=900):
    return LoaderBudget(14, memory, shared_memory, files)


def workers(budget, batch_bytes=50 * MIB):
    return choose(budget, batch_bytes, 1, None, None)[0]


def test_the_workers_fill_the_cores_and_the_queue_holds_a_step():
    assert choose(budget(), 50 * MIB, 64, None, None) == (13, 5)


def test_a_given_number_of_workers_is_kept():
    assert choose(budget(), 50 * MIB, 8, 2, None) == (2, 4)


def test_memory_limits_the_workers():
    assert workers(budget(memory=8 * GIB), 200 * MIB) < 4


def test_shared_memory_must_hold_the_queues_locks_but_no_batch():
    assert workers(budget(shared_memory=8 * MIB)) == 13
    assert workers(budget(shared_memory=0)) == 0


def test_open_files_limit_the_workers():
    assert workers(budget(files=40)) == 5
