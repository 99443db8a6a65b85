//! The communicator: checks each call, hands it to the engine, and waits no longer than allowed.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use meshloom_backend::{Communicator, Error, Group, Result};
use meshloom_ir::{DType, Reducer};

use crate::engine::{self, Call, Command, Mailbox, Parts};

/// The most bytes in one call. MPI counts with `int`, and a message also carries its address.
const MAX_BYTES: usize = i32::MAX as usize - (1 << 16);

/// The members of a group, and its channel.
type GroupKey = (Vec<usize>, u64);

#[derive(Debug)]
pub(crate) struct World {
    everyone: Arc<Members>,
    groups: Mutex<BTreeMap<GroupKey, Arc<Members>>>,
    mailbox: Arc<Mailbox>,
}

#[derive(Clone, Debug)]
struct Members {
    commands: Sender<Command>,
    timeout: Duration,
    /// The engine's number for the group.
    index: usize,
    processes: Vec<usize>,
    /// This process's place in `processes`.
    rank: usize,
}

impl World {
    pub(crate) fn start(expected: usize, timeout: Duration) -> Result<Self> {
        let failed = |reason: String| Error::Start { name: "mpi".into(), reason };
        let (commands, queue) = channel();
        let (ready, started) = channel();
        let mailbox = Arc::<Mailbox>::default();
        let for_engine = mailbox.clone();
        let thread = std::thread::Builder::new().name("meshloom-mpi".into());
        thread
            .spawn(move || engine::serve(&ready, &queue, for_engine))
            .map_err(|error| failed(error.to_string()))?;
        // Starting takes a while however short the timeout for later calls is.
        let [rank, count] = match started.recv_timeout(timeout.max(Duration::from_secs(60))) {
            Ok(Some(place)) => place,
            Ok(None) => return Err(failed("a process can start MPI only once".into())),
            Err(_) => return Err(failed("the other processes did not join in time".into())),
        };
        if count != expected {
            return Err(failed(format!(
                "{expected} processes were launched, but MPI sees {count}; is the launcher another MPI's?"
            )));
        }
        let everyone = Arc::new(Members {
            commands,
            timeout,
            index: 0,
            processes: (0..count).collect(),
            rank,
        });
        Ok(Self { everyone, groups: Mutex::default(), mailbox })
    }

    pub(crate) fn finish(&self) -> Result<()> {
        self.everyone.collective(
            "the end of the job",
            Call::AllReduce { dtype: DType::U8, reducer: Reducer::Max },
            vec![0],
        )?;
        self.everyone.ask("shutting down", Command::Finish).map(drop)
    }

    fn post(&self, to: usize, address: Vec<u8>, data: Vec<u8>) -> Result<()> {
        check_size(data.len() + address.len())?;
        if to >= self.processes() {
            return Err(Error::Argument(format!(
                "there is no process {to} among {}",
                self.processes()
            )));
        }
        let sent = self.everyone.commands.send(Command::Send { to: to as c_int, address, data });
        sent.map_err(|_| Error::Run("the job has finished".into()))
    }

    /// Waits for mail at `address`, and lets `take` have it.
    fn collect(
        &self,
        address: &[u8],
        timeout: Duration,
        take: fn(&mut VecDeque<Vec<u8>>) -> Option<Vec<u8>>,
    ) -> Option<Vec<u8>> {
        let messages = self.mailbox.messages.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self
            .mailbox
            .arrived
            .wait_timeout_while(messages, timeout, |all| !all.contains_key(address));
        let (mut messages, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let queue = messages.get_mut(address)?;
        let data = take(queue);
        if queue.is_empty() {
            messages.remove(address);
        }
        data
    }
}

impl Communicator for World {
    fn process(&self) -> usize {
        self.everyone.rank
    }

    fn processes(&self) -> usize {
        self.everyone.processes.len()
    }

    fn world(&self) -> Arc<dyn Group> {
        self.everyone.clone()
    }

    fn group(&self, members: &[usize], channel: u64) -> Result<Arc<dyn Group>> {
        let valid = members.is_sorted_by(|a, b| a < b) && members.last() < Some(&self.processes());
        let (true, Ok(rank)) = (valid, members.binary_search(&self.process())) else {
            return Err(Error::Argument(format!(
                "{members:?} is not a group with process {}",
                self.process()
            )));
        };
        let mut groups = self.groups.lock().unwrap_or_else(PoisonError::into_inner);
        let key = (members.to_vec(), channel);
        if let Some(known) = groups.get(&key) {
            return Ok(known.clone());
        }
        let group = Arc::new(Members {
            index: groups.len() + 1,
            processes: members.into(),
            rank,
            ..(*self.everyone).clone()
        });
        // The engine numbers groups as it is asked for them, also if this call gives up.
        groups.insert(key, group.clone());
        let members = members.iter().map(|&member| member as c_int).collect();
        group.ask("forming a group", |reply| Command::Group { members, reply })?;
        Ok(group)
    }

    fn send(&self, to: usize, tag: u64, data: Vec<u8>) -> Result<()> {
        self.post(to, message_address(self.process(), tag), data)
    }

    fn receive(&self, from: usize, tag: u64) -> Result<Vec<u8>> {
        let timeout = self.everyone.timeout;
        let rank = self.process();
        self.collect(&message_address(from, tag), timeout, VecDeque::pop_front).ok_or_else(|| {
            Error::Run(format!(
                "process {rank} waited {timeout:?} for a transfer from process {from}, and gave up"
            ))
        })
    }

    fn publish(&self, key: &[u8], value: &[u8]) -> Result<()> {
        self.mailbox.deliver(key_address(key), value.into());
        let mut others = (0..self.processes()).filter(|&other| other != self.process());
        others.try_for_each(|to| self.post(to, key_address(key), value.into()))
    }

    fn lookup(&self, key: &[u8], timeout: Duration) -> Option<Vec<u8>> {
        self.collect(&key_address(key), timeout.min(self.everyone.timeout), |values| {
            values.back().cloned()
        })
    }
}

fn message_address(from: usize, tag: u64) -> Vec<u8> {
    format!("message {from} {tag}").into()
}

fn key_address(key: &[u8]) -> Vec<u8> {
    [b"key ", key].concat()
}

impl Members {
    fn ask(
        &self,
        operation: &str,
        command: impl FnOnce(Sender<Vec<u8>>) -> Command,
    ) -> Result<Vec<u8>> {
        let (reply, answer) = channel();
        self.commands
            .send(command(reply))
            .map_err(|_| Error::Run("the job has finished".into()))?;
        answer.recv_timeout(self.timeout).map_err(|_| {
            let Self { timeout, processes, rank, .. } = self;
            Error::Run(format!(
                "process {} waited {timeout:?} for {operation} among the processes {processes:?}, and gave up",
                processes[*rank]
            ))
        })
    }

    fn collective(&self, operation: &str, call: Call, data: Vec<u8>) -> Result<Vec<u8>> {
        check_size(data.len())?;
        self.ask(operation, |reply| Command::Collective { group: self.index, call, data, reply })
    }

    fn parts(&self, sizes: &[usize]) -> Result<Parts> {
        let total = sizes.iter().fold(0, |total: usize, &size| total.saturating_add(size));
        check_size(total)?;
        require(sizes.len() == self.processes.len(), "a size for each member")?;
        let counts: Vec<_> = sizes.iter().map(|&size| size as c_int).collect();
        let starts = counts
            .iter()
            .scan(0, |next, count| Some(std::mem::replace(next, *next + count)))
            .collect();
        Ok(Parts { counts, starts, total })
    }
}

impl Group for Members {
    fn all_reduce(&self, data: Vec<u8>, dtype: DType, reducer: Reducer) -> Result<Vec<u8>> {
        require(
            dtype.accumulator() == dtype && reducer != Reducer::Region,
            "a reduction that MPI has",
        )?;
        self.collective("an all-reduce", Call::AllReduce { dtype, reducer }, data)
    }

    fn reduce_scatter(&self, data: Vec<u8>, dtype: DType, sizes: &[usize]) -> Result<Vec<u8>> {
        let Parts { counts, total, .. } = self.parts(sizes)?;
        require(dtype.accumulator() == dtype, "a reduction that MPI has")?;
        require(total == data.len(), "sizes that add up to its data")?;
        let counts = counts.into_iter().map(|bytes| bytes / dtype.bytes() as c_int).collect();
        self.collective(
            "a reduce-scatter",
            Call::ReduceScatter { dtype, counts, rank: self.rank },
            data,
        )
    }

    fn all_gather(&self, data: Vec<u8>, sizes: &[usize]) -> Result<Vec<u8>> {
        let parts = self.parts(sizes)?;
        require(sizes[self.rank] == data.len(), "the size of its own data")?;
        self.collective("an all-gather", Call::AllGather(parts), data)
    }

    fn all_to_all(&self, data: Vec<u8>, sent: &[usize], received: &[usize]) -> Result<Vec<u8>> {
        let sent = self.parts(sent)?;
        let received = self.parts(received)?;
        require(sent.total == data.len(), "sizes that add up to its data")?;
        self.collective("an all-to-all", Call::AllToAll { sent, received }, data)
    }
}

fn require(holds: bool, what: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::Argument(format!("a collective needs {what}"))) }
}

fn check_size(bytes: usize) -> Result<()> {
    if bytes > MAX_BYTES {
        return Err(Error::Argument(format!(
            "{bytes} bytes are more than MPI moves in one call, {MAX_BYTES}"
        )));
    }
    Ok(())
}
