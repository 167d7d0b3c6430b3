from tests.runner.rigs import command, write_config, write_op


def test_small_operands_the_result_and_the_error_are_printed(tmp_path):
    config = write_config(tmp_path, ops="[matmul]", sizes="[4x3x5]", data="integers")
    done = command("verify", config, cwd=tmp_path)
    assert done.returncode == 0
    assert sum(line.endswith(" =") for line in done.stdout.splitlines()) >= 3
    assert "error 0, tolerance" in done.stdout
    assert list(tmp_path.iterdir()) == [config]


def test_what_an_op_prints_is_shown_under_its_case_even_if_it_then_dies(tmp_path):
    body = "print(f'[red]size {x.size}\\x1b')\nif x.size == 2: os._exit(1)"
    done = command("verify", write_op(tmp_path, body, sizes=[1, 2]), cwd=tmp_path)
    assert list(dict.fromkeys(done.stderr.splitlines())) == [
        "double/cpu/library/float32/1/cache=warm printed:",
        r"  [red]size 1\x1b",
        "double/cpu/library/float32/2/cache=warm printed:",
        r"  [red]size 2\x1b",
    ]


def test_a_wrong_result_exits_3_and_a_shared_reason_is_said_once(tmp_path):
    body = "if x.size > 100: raise ValueError('too long')\nout[-1] += 1"
    done = command("verify", write_op(tmp_path, body, sizes=[100, 200, 300]), cwd=tmp_path)
    assert done.returncode == 3
    assert done.stdout.count("too long") == 1
    assert done.stdout.splitlines()[-1] == "3 cases: 1 wrong, 2 error"
