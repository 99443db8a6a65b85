//! What the processes of a job tell each other outside their programs. Each of these must be
//! called by all of them, in the same order, and with one process does next to nothing.

use std::collections::HashSet;
use std::fmt::Display;
use std::ops::Range;

use meshloom_ir::Literal;
use meshloom_mesh::Device;

use crate::source::elements;
use crate::{Array, Error, Result, Runtime, copy_overlap};

/// The bytes of its occasion that an exchange carries.
const OCCASION: usize = 56;

/// The most bytes that one call gathers. MPI's limit is 2 GiB, and a call holds its bytes twice.
const BYTES_PER_CALL: usize = 64 << 20;

impl Runtime {
    /// The number of processes that share the devices.
    pub fn processes(&self) -> usize {
        self.client().communicator().map_or(1, |others| others.processes())
    }

    /// Each process's `value`, in order. `occasion` says what the caller is doing, as in "saving
    /// step 5"; it is an error if another process is doing something else.
    pub fn exchange(&self, occasion: &str, value: u64) -> Result<Vec<u64>> {
        let mut message = [&value.to_le_bytes(), occasion.as_bytes()].concat();
        message.resize(8 + OCCASION, b' ');
        let all =
            self.all_gather(occasion, message.clone(), &vec![message.len(); self.processes()])?;
        let read = |(process, theirs): (usize, &[u8])| match theirs.split_first_chunk() {
            Some((value, rest)) if *rest == message[8..] => Ok(u64::from_le_bytes(*value)),
            _ => {
                let this = self.client().process();
                let theirs = String::from_utf8_lossy(&theirs[8..]);
                Err(failure(format!(
                    "process {this} is {occasion}, but process {process} is {}",
                    theirs.trim_end()
                )))
            }
        };
        all.chunks(message.len()).enumerate().map(read).collect()
    }

    /// Fails unless all processes have the same `data`, which the error calls `what`.
    pub fn check_same(&self, what: &str, data: &[u8]) -> Result<()> {
        let hashes =
            self.exchange(&format!("comparing {what}"), xxhash_rust::xxh3::xxh3_64(data))?;
        match hashes.iter().position(|hash| *hash != hashes[0]) {
            Some(other) => {
                Err(Error::Argument(format!("processes 0 and {other} differ in {what}")))
            }
            None => Ok(()),
        }
    }

    /// Gives `outcome` back, unless it is a success and another process has an error: then this
    /// one fails with that one's message, and does not go on to wait for it. `is_failure` tells
    /// which errors are [failures](Error::is_failure), so that all processes end alike.
    pub fn fail_together<T, E: Display + From<Error>>(
        &self,
        occasion: &str,
        outcome: Result<T, E>,
        is_failure: impl Fn(&E) -> bool,
    ) -> Result<T, E> {
        // An error travels as one byte for `is_failure`, and then its text.
        let mut report = Vec::new();
        if let Err(error) = &outcome {
            report.push(u8::from(is_failure(error)));
            report.extend(error.to_string().bytes());
        }
        let sizes = self.exchange(occasion, report.len() as u64)?;
        let sizes: Vec<_> = sizes.into_iter().map(|size| size as usize).collect();
        let Some(first) = sizes.iter().position(|&size| size > 0) else { return outcome };
        let reports = self.all_gather(occasion, report, &sizes)?;
        outcome?;
        let text = String::from_utf8_lossy(&reports[1..sizes[first]]);
        let message = format!("in process {first}: {text}");
        Err(if reports[0] == 1 { failure(message) } else { Error::Data(message) }.into())
    }

    /// Every process's `data`, of `sizes`, joined. Each call fills the next window of the result,
    /// so there is no limit to its length.
    fn all_gather(&self, occasion: &str, data: Vec<u8>, sizes: &[usize]) -> Result<Vec<u8>> {
        let Some(others) = self.client().communicator() else { return Ok(data) };
        let total = sizes.iter().sum();
        let mut joined = Vec::with_capacity(total);
        let mut remaining = sizes.to_vec();
        let mut unsent = &data[..];
        while joined.len() < total {
            let mut room = BYTES_PER_CALL;
            let mut shares = Vec::new();
            for left in &mut remaining {
                let share = room.min(*left);
                room -= share;
                *left -= share;
                shares.push(share);
            }
            let (sent, rest) = unsent.split_at(shares[others.process()]);
            unsent = rest;
            let window = others.world().all_gather(sent.to_vec(), &shares).map_err(|error| {
                failure(format!("process {} is {occasion}: {error}", others.process()))
            })?;
            joined.extend(window);
        }
        Ok(joined)
    }
}

impl Array {
    /// Each distinct shard that is not empty, with the first device that holds it, sorted by device.
    pub fn owners(&self) -> Vec<(Device, Vec<Range<usize>>)> {
        let placement = self.placement();
        let mut seen = HashSet::new();
        let shard =
            |(position, &device)| (device, placement.sharding().region(&self.ty().shape, position));
        let mut shards: Vec<_> = placement.mesh().devices().iter().enumerate().map(shard).collect();
        // Equal placements may list replicas in any order, and all processes must pick the same one.
        shards.sort_by_key(|&(device, _)| device);
        shards.retain(|(_, region)| elements(region) > 0 && seen.insert(region.clone()));
        shards
    }

    /// The whole tensor in every process, also in those that hold no part of it.
    pub fn gather(&self, runtime: &Runtime) -> Result<Literal> {
        if runtime.processes() == 1 {
            return self.to_literal();
        }
        let width = self.ty().dtype.bytes();
        let mut owners = self.owners();
        owners.sort_by_key(|(device, _)| device.process());
        let mut local = Vec::new();
        let mut sizes = vec![0; runtime.processes()];
        for (device, region) in &owners {
            sizes[device.process()] += elements(region) * width;
            if let Some(shard) = self.shard(*device)? {
                local.extend(shard.data.bytes());
            }
        }
        let all = runtime.all_gather("gathering a tensor", local, &sizes)?;
        let mut whole = Literal::try_zeros(self.ty().clone())?;
        let span: Vec<_> = self.ty().shape.iter().map(|&size| 0..size).collect();
        let mut rest = &all[..];
        for (_, region) in &owners {
            let copied = copy_overlap((rest, region), (whole.bytes_mut(), &span), region, width);
            rest = &rest[copied * width..];
        }
        Ok(whole)
    }
}

fn failure(message: String) -> Error {
    meshloom_backend::Error::Run(message).into()
}
