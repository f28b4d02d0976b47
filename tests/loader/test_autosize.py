"""The loader's workers and prefetch depth."""

from trainfeed.loader.autosize import LoaderBudget, choose

GIB = 2**30


def test_the_loader_fits_the_cores_memory_and_open_files():
    roomy = LoaderBudget(14, 200 * GIB, 100 * GIB, 900)
    assert choose(roomy, 50 << 20, 64, None, None) == (13, 5)
    assert choose(roomy, 50 << 20, 8, 2, None) == (2, 4)
    assert choose(LoaderBudget(14, 8 * GIB, 100 * GIB, 900), 200 << 20, 1, None, None)[0] < 4
    assert choose(LoaderBudget(14, 200 * GIB, 8 << 20, 900), 50 << 20, 1, None, None)[0] == 13  # batches avoid /dev/shm
    assert (
        choose(LoaderBudget(14, 200 * GIB, 0, 900), 50 << 20, 1, None, None)[0] == 0
    )  # but the queues' locks are there
    assert choose(LoaderBudget(14, 200 * GIB, 100 * GIB, 40), 50 << 20, 1, None, None)[0] == 5
