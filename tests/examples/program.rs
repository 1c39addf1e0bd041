//! Locates and runs the example executables.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, thread};

/// Returns a command for the example `name`, with stdin, stdout and stderr piped.
pub fn make_example_command(name: &str) -> Command {
    pipe_stdio(Command::new(build_example(name)))
}

pub fn pipe_stdio(mut command: Command) -> Command {
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Returns the path of the example `name`, and builds it if it is stale: `cargo test` builds the
/// examples only when no target is selected.
fn build_example(name: &str) -> PathBuf {
    let test_executable = env::current_exe().unwrap().canonicalize().unwrap();
    let tmp_dir = Path::new(env!("CARGO_TARGET_TMPDIR"));
    let target_dir = tmp_dir.parent().unwrap().canonicalize().unwrap();
    let profile_dir =
        test_executable.ancestors().find(|dir| dir.parent() == Some(&target_dir)).unwrap();
    let program = profile_dir.join("examples").join(name);
    if is_up_to_date(&program) != Some(true) {
        let profile = profile_dir.file_name().filter(|name| *name != "debug");
        let mut cargo = Command::new(env!("CARGO"));
        cargo.args(["build", "--quiet", "--examples", "--profile"]);
        cargo.arg(profile.unwrap_or("dev".as_ref()));
        cargo.arg("--target-dir").arg(target_dir);
        assert!(cargo.status().unwrap().success(), "`cargo build --examples` failed");
    }
    program
}

/// Returns whether `program` is at least as new as every source in its dep-info file, or `None` if
/// either file cannot be read.
fn is_up_to_date(program: &Path) -> Option<bool> {
    let modified = |path: &Path| fs::metadata(path).ok()?.modified().ok();
    let (built_at, dep_info) =
        (modified(program)?, fs::read_to_string(program.with_extension("d")).ok()?);
    let mut sources = dep_info.split_once(": ")?.1.split_whitespace();
    Some(sources.all(|source| modified(source.as_ref()).is_some_and(|time| time <= built_at)))
}

/// The exit status and output of a finished process.
#[derive(Debug)]
pub struct CommandOutput {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl CommandOutput {
    /// Runs `command` to completion with `input` on stdin.
    pub fn capture(command: &mut Command, input: impl AsRef<[u8]>) -> Self {
        let (mut child, input) = (command.spawn().unwrap(), input.as_ref());
        let mut stdin = child.stdin.take().unwrap();
        let output = thread::scope(|scope| {
            // The child can exit without reading, so a write error is ignored.
            scope.spawn(move || stdin.write_all(input));
            child.wait_with_output().unwrap()
        });
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self { status: output.status.code(), stdout, stderr }
    }

    /// Asserts exit status 0 and an empty stderr, and returns the lines of stdout.
    #[track_caller]
    pub fn expect_success(&self) -> Vec<&str> {
        assert_eq!((self.status, &*self.stderr), (Some(0), ""));
        self.stdout.lines().collect()
    }

    /// Asserts exit status 1, an empty stdout, and a stderr that contains `cause`.
    #[track_caller]
    pub fn assert_fatal_error(&self, cause: &str) {
        assert_eq!((self.status, &*self.stdout), (Some(1), ""), "{self:?}");
        assert!(self.stderr.contains(cause), "{self:?}");
    }
}
