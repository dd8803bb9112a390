import os
import shutil
import signal

import pytest
from toy_project import LOAD, LOAD_CORE, NO_TORCH, ToyProject

BUILDING = "building the native extension"
NO_COMPILER = {"PATH": "/nonexistent", "CXX": ""}
BUILD_COMMAND = "from watchdog._cli import main; raise SystemExit(main(['build', *{}]))"


@pytest.fixture
def toy(tmp_path):
    return ToyProject(tmp_path / "a folder")


@pytest.fixture(scope="module")
def prebuilt_cache(tmp_path_factory):
    project = ToyProject(tmp_path_factory.mktemp("prebuilt"))
    result = project.run(BUILD_COMMAND.format([]))
    assert result.stdout == f"{project.adapters()[0]}\n", result.stderr
    return project.cache


@pytest.fixture
def built(toy, prebuilt_cache):
    shutil.copytree(prebuilt_cache, toy.cache)
    return toy


def build_error(result):
    assert result.stderr.count("Traceback") == 1, result.stderr
    _, found, message = result.stderr.partition("BuildError: ")
    assert found, result.stderr
    return message


def test_ranks_that_start_together_build_once(toy):
    results = toy.run_together(6)
    assert [result.stdout for result in results] == ["42\n"] * 6
    assert sum(BUILDING in result.stderr for result in results) == 1
    assert len(toy.adapters()) == 1


def test_threads_that_start_together_get_one_module(toy):
    result = toy.run(
        "from concurrent.futures import ThreadPoolExecutor\n"
        "from watchdog._build import load_native\n"
        "print(len(set(ThreadPoolExecutor(4).map(lambda _: load_native(), range(4)))))"
    )
    assert (result.stdout, result.stderr.count(BUILDING)) == ("1\n", 1)


def test_a_killed_builder_leaves_no_stale_lock(toy):
    with toy.start() as builder:
        try:
            assert BUILDING in builder.stderr.readline()
        finally:
            os.killpg(builder.pid, signal.SIGKILL)
    assert toy.run().stdout == "42\n"


def test_a_file_system_without_locks_still_builds(toy):
    refuse = "import fcntl\ndef flock(*_): raise OSError(38, 'no locks')\nfcntl.flock = flock\n"
    assert [result.stdout for result in toy.run_together(2, refuse + LOAD)] == ["42\n"] * 2


def test_a_prebuilt_cache_needs_no_compiler_and_is_not_written_to(built):
    for lock in built.cache.glob("*.lock"):
        lock.unlink()
    before = built.cache.stat().st_mtime_ns, built.adapters()[0].stat().st_mtime_ns
    result = built.run(**NO_COMPILER)
    assert (result.stdout, result.stderr) == ("42\n", "")
    assert (built.cache.stat().st_mtime_ns, built.adapters()[0].stat().st_mtime_ns) == before


def test_the_one_file_that_build_names_is_enough(built):
    built.cores()[0].unlink()
    result = built.run("import os; vars(os).pop('memfd_create', None)\n" + LOAD, **NO_COMPILER)
    assert (result.stdout, result.stderr) == ("42\n", "")


def test_the_default_cache_is_the_xdg_one(built, tmp_path):
    built.cache.rename(tmp_path / "collective-watchdog")
    result = built.run(COLLECTIVE_WATCHDOG_CACHE_DIR="", XDG_CACHE_HOME=tmp_path, **NO_COMPILER)
    assert result.stdout == "42\n"


def test_without_a_usable_home_the_accounts_own_cache_serves(built, tmp_path):
    (tmp_path / ".cache").mkdir()
    built.cache.rename(tmp_path / ".cache" / "collective-watchdog")
    entry = f"types.SimpleNamespace(pw_dir='{tmp_path}')"
    account = f"import pwd, types; pwd.getpwuid = lambda _: {entry}"
    homeless = {"COLLECTIVE_WATCHDOG_CACHE_DIR": "", "XDG_CACHE_HOME": "", "HOME": "/dev/null"}
    assert built.run(f"{account}\n{LOAD}", **homeless, **NO_COMPILER).stdout == "42\n"


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-2000], lambda data: bytes(64) + data[64:]],
    ids=["empty", "truncated", "overwritten"],
)
@pytest.mark.parametrize(
    ("which", "load"),
    [(ToyProject.adapters, LOAD), (ToyProject.cores, LOAD_CORE)],
    ids=["adapter", "core"],
)
def test_a_damaged_library_is_rebuilt(built, which, load, damage):
    (library,) = which(built)
    library.write_bytes(damage(library.read_bytes()))
    result = built.run(load)
    assert result.stdout == "42\n"
    assert BUILDING in result.stderr


def test_changed_sources_are_rebuilt(built):
    built.set_answer(43)
    assert built.run().stdout == "43\n"


def test_another_torch_gets_an_adapter_of_its_own_and_keeps_the_core(built):
    before = built.cores()[0].stat().st_ino
    built.set_torch("2.14.1+cu130")
    assert f"{BUILDING}'s adapter" in built.run().stderr
    assert len(built.adapters()) == 2
    assert [core.stat().st_ino for core in built.cores()] == [before]


def test_the_core_builds_and_loads_without_torch(toy):
    result = toy.run(NO_TORCH + BUILD_COMMAND.format(["--core"]))
    assert result.stdout == f"{toy.cores()[0]}\n", result.stderr
    assert toy.run(NO_TORCH + LOAD_CORE, **NO_COMPILER).stdout == "42\n"
    assert toy.adapters() == []


def test_force_builds_again(built):
    assert BUILDING not in built.run(BUILD_COMMAND.format([])).stderr
    assert BUILDING in built.run(BUILD_COMMAND.format(["--force"])).stderr


def test_a_chosen_library_is_used_whatever_the_sources_say(built):
    built.set_answer(43)
    chosen = built.adapters()[0].rename(built.root / "chosen.so")
    shutil.rmtree(built.cache)
    result = built.run(f"{LOAD}\n{LOAD_CORE}", COLLECTIVE_WATCHDOG_NATIVE=chosen, **NO_COMPILER)
    assert result.stdout == "42\n42\n"


def test_a_chosen_library_must_exist_and_fit_this_torch(built):
    built.set_torch("2.11.0")
    wrong = built.run(COLLECTIVE_WATCHDOG_NATIVE=built.adapters()[0])
    assert "was not built for torch 2.11.0" in build_error(wrong)
    assert "=gone.so cannot be read" in build_error(built.run(COLLECTIVE_WATCHDOG_NATIVE="gone.so"))


def test_no_compiler_is_one_clear_error(toy):
    message = build_error(toy.run(**NO_COMPILER))
    assert "no C++ compiler" in message
    assert "collective-watchdog build" in message
    assert "CXX=g++-99 is not a program" in build_error(toy.run(CXX="g++-99"))


def test_the_command_reports_an_error_without_a_traceback(toy):
    result = toy.run(BUILD_COMMAND.format([]), **NO_COMPILER)
    assert result.returncode == 1
    assert result.stderr.startswith("collective-watchdog: ")
    assert result.stderr.count("\n") == 1


@pytest.mark.parametrize("version", ["1.13.1", "2.8.0+cu128", "2.17.0.dev1", "3.0.0"])
def test_an_unsupported_torch_is_named(toy, version):
    toy.set_torch(version)
    assert f"torch 2.9 to 2.16, and this is torch {version}." in build_error(toy.run())


LOAD_FOR = "from watchdog._build import load_for\nfor _ in 'ab': print(load_for({!r}, print)[1])"


def test_auto_takes_the_basic_adapter_for_an_unknown_torch_and_says_so_once(built):
    assert built.run(LOAD_FOR.format("auto")).stdout == "native\nnative\n"
    built.set_torch("3.0.0")
    said, *chosen = built.run(LOAD_FOR.format("auto"), **NO_COMPILER).stdout.splitlines()
    assert "basic adapter" in said
    assert "this is torch 3.0.0" in said
    assert chosen == ["basic", "basic"]
    assert built.run(LOAD_FOR.format("basic"), **NO_COMPILER).stdout == "basic\nbasic\n"
    assert "this is torch 3.0.0" in build_error(built.run(LOAD_FOR.format("native")))


def test_auto_takes_the_basic_adapter_where_only_the_core_is_built(built):
    built.set_torch("2.14.1")
    assert built.run(LOAD_FOR.format("auto"), **NO_COMPILER).stdout.endswith("basic\nbasic\n")
    assert built.run(BUILD_COMMAND.format([]), **NO_COMPILER).returncode == 1
    asked = built.run(BUILD_COMMAND.format([]), COLLECTIVE_WATCHDOG_ADAPTER="basic", **NO_COMPILER)
    assert asked.stdout == f"{built.cores()[0]}\n"
    built.cores()[0].unlink()
    assert "no C++ compiler" in built.run(LOAD_FOR.format("auto"), **NO_COMPILER).stderr


def test_the_command_builds_only_the_core_for_an_unknown_torch(toy):
    toy.set_torch("2.8.0")
    result = toy.run(BUILD_COMMAND.format([]))
    assert (result.stdout, toy.adapters()) == (f"{toy.cores()[0]}\n", [])
    assert "only the core is built" in result.stderr


def test_a_torch_without_distributed_is_named(toy):
    toy.set_torch("2.13.0", distributed=False)
    assert "without torch.distributed" in build_error(toy.run())


def test_a_missing_torch_is_named(toy):
    assert "has no torch" in build_error(toy.run(NO_TORCH + LOAD))


def test_an_unwritable_cache_names_the_variable(toy):
    result = toy.run(COLLECTIVE_WATCHDOG_CACHE_DIR=toy.root / "CMakeLists.txt" / "cache")
    assert "Set COLLECTIVE_WATCHDOG_CACHE_DIR to a writable folder" in build_error(result)


def test_a_failed_build_is_shared_with_waiting_ranks_but_not_with_later_ones(toy):
    toy.set_answer("no_such_name")
    results = toy.run_together(3)
    assert all("no_such_name" in build_error(result) for result in results)
    assert sum(BUILDING in result.stderr for result in results) < 3
    assert BUILDING in toy.run().stderr
    assert toy.adapters() == []
