//! What the topics share.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use serde_json::Value;

/// The command with these arguments, in `folder`.
pub(crate) fn meshloom(folder: &Path, arguments: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_meshloom"));
    command.current_dir(folder).args(arguments.split_whitespace());
    command.env_remove("RUST_LOG").stdout(Stdio::piped());
    command
}

/// A run with dropout, shuffling and Adam on a very small model, all within `folder`.
pub(crate) fn tiny(folder: &Path, flags: &str) -> Command {
    let config = r#"{"model_type": "gpt2", "vocab_size": 256, "n_embd": 8, "n_head": 2, "n_layer": 1, "n_positions": 8}"#;
    fs::write(folder.join("config.json"), config).unwrap();
    let run = "train --model . --from-scratch --data synthetic --order shuffled --batch 2 --seq 8 --mesh fsdp=2 --json";
    meshloom(folder, &format!("{run} {flags}"))
}

/// `command` as the last arguments of `launcher`, such as `nohup`.
pub(crate) fn under(launcher: &[&str], command: &Command) -> Command {
    let mut outer = Command::new(launcher[0]);
    outer.args(&launcher[1..]).arg(command.get_program()).args(command.get_args());
    outer.current_dir(command.get_current_dir().unwrap());
    outer.env_remove("RUST_LOG").stdin(Stdio::null()).stdout(Stdio::piped());
    outer
}

/// `command` with a disk that takes only so many bytes of a file.
pub(crate) fn with_room_for(bytes: usize, command: &Command) -> Command {
    let script = format!(r#"trap "" XFSZ; ulimit -f {}; exec "$@""#, bytes / 512);
    under(&["sh", "-c", &script, "sh"], command)
}

pub(crate) fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

/// Copies the files of a fixture into `folder`.
pub(crate) fn copy_fixture(name: &str, folder: &Path) {
    fs::create_dir_all(folder).unwrap();
    for file in names(&fixture(name)) {
        fs::copy(fixture(name).join(&file), folder.join(&file)).unwrap();
    }
}

/// The names in `folder`, sorted.
pub(crate) fn names(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    let mut names: Vec<_> =
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect();
    names.sort();
    names
}

/// The lines of JSON that `child` prints, as they come.
pub(crate) fn lines(child: &mut Child) -> impl Iterator<Item = Value> + use<> {
    BufReader::new(child.stdout.take().unwrap())
        .lines()
        .map(|line| serde_json::from_str(&line.unwrap()).unwrap())
}

/// What a command that has ended printed.
pub(crate) struct Printed {
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// Runs `command`, which must exit with `status`.
#[track_caller]
pub(crate) fn exits_with(status: i32, command: &mut Command) -> Printed {
    let output = command.output().unwrap();
    let stdout = String::from_utf8(output.stdout).unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(status), "{command:?}: {stderr}");
    Printed { stdout, stderr }
}

/// The lines of JSON of a command that must succeed.
#[track_caller]
pub(crate) fn json(command: &mut Command) -> Vec<Value> {
    exits_with(0, command).json()
}

impl Printed {
    pub(crate) fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Standard error must hold each of `words`.
    #[track_caller]
    pub(crate) fn says(&self, words: &[&str]) -> &Self {
        for word in words {
            assert!(self.stderr.contains(word), "no `{word}` in: {}", self.stderr);
        }
        self
    }
}
