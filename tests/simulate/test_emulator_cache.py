"""The cached executable of the emulator."""

from support.gpu import needs_cxx

from tensorir.simulate.cuda import toolchain

pytestmark = needs_cxx


def test_a_damaged_emulator_is_rebuilt(tmp_path, monkeypatch):
    compiler, builds = toolchain.find_compiler(), []

    def compile_quickly(self, text, flags, output):
        builds.append(output.write_bytes(b"machine code" * 10))
        output.chmod(0o700)

    monkeypatch.setenv("TENSORIR_CACHE", str(tmp_path))
    monkeypatch.setattr(toolchain.Compiler, "run", compile_quickly)
    path = toolchain.machine(compiler)
    intact = toolchain.machine(compiler).read_bytes()
    assert len(builds) == 1
    for damaged in b"", intact[:50], intact.replace(b"m", b"n", 1), intact + b"\0":
        path.write_bytes(damaged)
        assert toolchain.machine(compiler).read_bytes() == intact
    path.chmod(0o600)
    assert toolchain.machine(compiler).stat().st_mode & 0o100
    assert len(builds) == 6
