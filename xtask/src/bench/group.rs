//! A program and its children, as a process group that is stopped, continued and killed as one.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};
use tempfile::TempDir;

/// How often a wait for a line looks for an interrupt, and for the program's end.
const POLL: Duration = Duration::from_millis(100);
/// The file in the scratch folder that takes the standard error.
const ERRORS: &str = "stderr";

/// Dropping it kills every process of the group.
pub(super) struct Group {
    leader: Child,
    /// The standard output. Unlike a pipe, a socket can be read with a timeout.
    output: BufReader<UnixStream>,
    partial_line: Vec<u8>,
    /// The program's `TMPDIR`. Inductor caches there, so it compiles everything in every run.
    scratch: TempDir,
}

impl Group {
    pub(super) fn start(command: &mut Command) -> Result<Self> {
        let scratch = tempfile::tempdir()?;
        let (reader, writer) = UnixStream::pair()?;
        reader.set_read_timeout(Some(POLL))?;
        command.process_group(0).env("TMPDIR", scratch.path());
        command.stdin(Stdio::null()).stdout(OwnedFd::from(writer));
        command.stderr(File::create(scratch.path().join(ERRORS))?);
        let leader = command.spawn();
        // The command's copy of the socket would keep the output from ending.
        command.stdout(Stdio::null());
        let leader = leader.with_context(|| format!("cannot start {command:?}"))?;
        Ok(Self { leader, output: BufReader::new(reader), partial_line: Vec::new(), scratch })
    }

    /// Waits for the leader, which is the process that prints, to stop or exit.
    pub(super) fn stop(&self) -> Result<()> {
        kill_process_group(self.id(), Signal::STOP)?;
        // A leader in `vfork` never stops, as it waits for a child that has. It prints nothing either.
        let start = Instant::now();
        while !self.leader_has(WaitIdOptions::STOPPED | WaitIdOptions::EXITED)?
            && start.elapsed() < POLL
        {
            std::thread::sleep(Duration::from_millis(1));
        }
        Ok(())
    }

    pub(super) fn resume(&self) -> Result<()> {
        Ok(kill_process_group(self.id(), Signal::CONT)?)
    }

    /// Waits for a line. There is none once the leader has exited and all its lines are read.
    pub(super) fn next_line(&mut self, interrupted: &AtomicBool) -> Result<Option<String>> {
        loop {
            ensure!(!interrupted.load(Ordering::SeqCst), "interrupted");
            // A child may hold the output open after the leader has gone.
            let had_exited = self.leader_has(WaitIdOptions::EXITED)?;
            match self.read_line()? {
                Read::Line(line) => return Ok(Some(line)),
                Read::Nothing if !had_exited => {}
                Read::Nothing | Read::End => return Ok(None),
            }
        }
    }

    /// The lines that are printed and not yet read.
    pub(super) fn waiting_lines(&mut self) -> Result<Vec<String>> {
        self.output.get_ref().set_nonblocking(true)?;
        let mut lines = Vec::new();
        while let Read::Line(line) = self.read_line()? {
            lines.push(line);
        }
        self.output.get_ref().set_nonblocking(false)?;
        Ok(lines)
    }

    /// Waits for the leader to exit. If it failed, the error has its standard error.
    pub(super) fn check_exit(&self) -> Result<()> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        let status = rustix::io::retry_on_intr(|| waitid(WaitId::Pid(self.id()), options))?;
        let status = status.context("it has not exited")?;
        let errors = fs::read(self.scratch.path().join(ERRORS))?;
        let cause = match status.terminating_signal() {
            Some(signal) => format!("was killed by signal {signal}"),
            None => "failed".into(),
        };
        let errors = String::from_utf8_lossy(&errors);
        ensure!(status.exit_status() == Some(0), "it {cause}: {}", errors.trim());
        Ok(())
    }

    /// The leader is only reaped on drop, so until then no other group can get this id.
    fn id(&self) -> Pid {
        Pid::from_child(&self.leader)
    }

    fn leader_has(&self, changes: WaitIdOptions) -> Result<bool> {
        let options = changes | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        Ok(waitid(WaitId::Pid(self.id()), options)?.is_some())
    }

    fn read_line(&mut self) -> Result<Read> {
        match self.output.read_until(b'\n', &mut self.partial_line) {
            Ok(0) => Ok(Read::End),
            Ok(_) => {
                let line = std::mem::take(&mut self.partial_line);
                Ok(Read::Line(String::from_utf8_lossy(&line).into()))
            }
            Err(error) if error.kind() == ErrorKind::WouldBlock => Ok(Read::Nothing),
            Err(error) => Err(error.into()),
        }
    }
}

enum Read {
    Line(String),
    /// No whole line has come yet.
    Nothing,
    End,
}

impl Drop for Group {
    fn drop(&mut self) {
        // Neither call can fail for a child that has not been reaped.
        let _ = kill_process_group(self.id(), Signal::KILL);
        let _ = self.leader.wait();
    }
}
