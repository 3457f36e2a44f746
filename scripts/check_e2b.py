"""Has E2B's official SDK use every part of the protocol that `e2b_world` does.

The tests run it against their stand-in server, which E2B_API_URL and E2B_SANDBOX_URL name.
"""

from e2b import CommandExitException, Sandbox


def main() -> None:
    sandbox = Sandbox.create("base", timeout=300, allow_internet_access=False)
    Sandbox.connect(sandbox.sandbox_id, timeout=300)
    sandbox.set_timeout(300)
    assert sandbox.commands.run("echo out").stdout == "out\n"

    running = sandbox.commands.run("cat >&2; exit 3", background=True, stdin=True)
    sandbox.commands.send_stdin(running.pid, "typed")
    sandbox.commands.close_stdin(running.pid)
    try:
        running.wait()
    except CommandExitException as ended:
        assert (ended.exit_code, ended.stderr) == (3, "typed")
    else:
        raise AssertionError("the exit code was lost")
    assert sandbox.kill()


if __name__ == "__main__":
    main()
