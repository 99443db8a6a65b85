//! The one thread that talks to MPI. It starts non-blocking calls for the others, and polls them.
//!
//! MPI's default error handler ends the whole job, so return codes are not read.

use std::collections::{BTreeMap, VecDeque};
use std::ffi::c_int;
use std::mem::zeroed;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};

use meshloom_ir::{DType, Reducer};
use mpi::ffi::{self, MPI_Comm, MPI_Datatype, MPI_Op, MPI_Request};

use crate::aligned::Aligned;

/// How long after the last activity the thread keeps polling without a pause.
const EAGER: Duration = Duration::from_micros(300);
/// The pauses while a call is under way, and while there may only be mail.
const PAUSES: [Duration; 2] = [Duration::from_micros(20), Duration::from_micros(500)];

pub(crate) enum Command {
    /// Makes the next group.
    Group {
        members: Vec<c_int>,
        reply: Sender<Vec<u8>>,
    },
    Collective {
        group: usize,
        call: Call,
        data: Vec<u8>,
        reply: Sender<Vec<u8>>,
    },
    Send {
        to: c_int,
        address: Vec<u8>,
        data: Vec<u8>,
    },
    /// Shuts MPI down once all messages have left.
    Finish(Sender<Vec<u8>>),
}

/// A collective. Counts are in elements, or in bytes where there is no element type.
pub(crate) enum Call {
    AllReduce { dtype: DType, reducer: Reducer },
    ReduceScatter { dtype: DType, counts: Vec<c_int>, rank: usize },
    AllGather(Parts),
    AllToAll { sent: Parts, received: Parts },
}

/// Consecutive parts of a buffer.
pub(crate) struct Parts {
    pub counts: Vec<c_int>,
    pub starts: Vec<c_int>,
    pub total: usize,
}

/// The messages that have arrived, oldest first, by the address that their sender gave them.
#[derive(Debug, Default)]
pub(crate) struct Mailbox {
    pub messages: Mutex<BTreeMap<Vec<u8>, VecDeque<Vec<u8>>>>,
    pub arrived: Condvar,
}

impl Mailbox {
    pub(crate) fn deliver(&self, address: Vec<u8>, data: Vec<u8>) {
        self.messages
            .lock()
            .unwrap_or_else(PoisonError::into_inner)
            .entry(address)
            .or_default()
            .push_back(data);
        self.arrived.notify_all();
    }
}

/// A call under way, with everything that MPI may touch until it completes.
struct Pending {
    request: MPI_Request,
    result: Aligned,
    reply: Option<Sender<Vec<u8>>>,
    _lent: Option<(Call, Aligned)>,
}

struct Engine {
    /// The first is all processes.
    groups: Vec<MPI_Comm>,
    pending: Vec<Pending>,
    /// Kept apart, so that messages are delivered in the order in which they were sent.
    incoming: VecDeque<Pending>,
    mailbox: Arc<Mailbox>,
}

/// Starts MPI, reports this process's rank and their number, and serves commands.
pub(crate) fn serve(
    ready: &Sender<Option<[usize; 2]>>,
    commands: &Receiver<Command>,
    mailbox: Arc<Mailbox>,
) {
    use mpi::traits::{AsRaw, Communicator};
    let Some((universe, _)) = mpi::initialize_with_threading(mpi::Threading::Funneled) else {
        let _ = ready.send(None);
        return;
    };
    let world = universe.world();
    let _ = ready.send(Some([world.rank() as usize, world.size() as usize]));
    let mut engine = Engine {
        groups: vec![world.as_raw()],
        pending: Vec::new(),
        incoming: VecDeque::new(),
        mailbox,
    };
    let mut active = Instant::now();
    let mut finishing = None;
    while finishing.is_none() || engine.is_busy() {
        let pause = if active.elapsed() < EAGER {
            Duration::ZERO
        } else {
            PAUSES[usize::from(!engine.is_busy())]
        };
        match commands.recv_timeout(pause) {
            Ok(Command::Finish(reply)) => finishing = Some(reply),
            Ok(command) => {
                engine.start(command);
                active = Instant::now();
            }
            Err(RecvTimeoutError::Timeout) => std::thread::yield_now(),
            // Shutting down would wait for the others. Leaving tells the launcher to end them.
            Err(RecvTimeoutError::Disconnected) => return std::mem::forget((universe, engine)),
        }
        engine.poll();
    }
    drop(universe);
    let _ = finishing.map(|reply| reply.send(Vec::new()));
}

impl Engine {
    fn is_busy(&self) -> bool {
        !self.pending.is_empty() || !self.incoming.is_empty()
    }

    fn start(&mut self, command: Command) {
        // SAFETY: this thread started MPI. Buffers and counts are on the heap, and stay in a
        // `Pending` until the request completes. The caller has checked that lengths fit `c_int`.
        unsafe {
            let mut request = ffi::RSMPI_REQUEST_NULL;
            match command {
                Command::Group { members, reply } => {
                    let mut all = zeroed();
                    let mut some = zeroed();
                    let mut group = zeroed();
                    ffi::MPI_Comm_group(self.groups[0], &mut all);
                    ffi::MPI_Group_incl(all, members.len() as c_int, members.as_ptr(), &mut some);
                    ffi::MPI_Comm_create_group(self.groups[0], some, GROUP_TAG, &mut group);
                    ffi::MPI_Group_free(&mut some);
                    ffi::MPI_Group_free(&mut all);
                    self.groups.push(group);
                    let _ = reply.send(Vec::new());
                }
                Command::Collective { group, call, data, reply } => {
                    let mut data = Aligned::new(data);
                    let result = call.start(self.groups[group], data.bytes_mut(), &mut request);
                    self.pending.push(Pending {
                        request,
                        result,
                        reply: Some(reply),
                        _lent: Some((call, data)),
                    });
                }
                Command::Send { to, address, mut data } => {
                    data.extend(address.iter().chain(&address.len().to_le_bytes()));
                    let len = data.len() as c_int;
                    let mut data = Aligned::new(data);
                    ffi::MPI_Isend(
                        data.bytes_mut().as_ptr().cast(),
                        len,
                        ffi::RSMPI_UINT8_T,
                        to,
                        MAIL_TAG,
                        self.groups[0],
                        &mut request,
                    );
                    self.pending.push(Pending { request, result: data, reply: None, _lent: None });
                }
                Command::Finish(_) => {}
            }
        }
    }

    fn poll(&mut self) {
        for done in self.pending.extract_if(.., Pending::is_done) {
            let _ = done.reply.map(|reply| reply.send(done.result.into_bytes()));
        }
        // SAFETY: this thread started MPI, and the buffer has the message's size.
        unsafe {
            let mut found = 0;
            let mut message = zeroed();
            let mut status = zeroed();
            let mut len = 0;
            let mut request = zeroed();
            ffi::MPI_Improbe(
                ffi::RSMPI_ANY_SOURCE,
                MAIL_TAG,
                self.groups[0],
                &mut found,
                &mut message,
                &mut status,
            );
            if found != 0 {
                ffi::MPI_Get_count(&status, ffi::RSMPI_UINT8_T, &mut len);
                let mut result = Aligned::new(vec![0; len as usize]);
                ffi::MPI_Imrecv(
                    result.bytes_mut().as_mut_ptr().cast(),
                    len,
                    ffi::RSMPI_UINT8_T,
                    &mut message,
                    &mut request,
                );
                self.incoming.push_back(Pending { request, result, reply: None, _lent: None });
            }
        }
        while let Some(message) = self.incoming.pop_front_if(Pending::is_done) {
            let mut data = message.result.into_bytes();
            let length = data.split_off(data.len() - size_of::<usize>());
            let length =
                usize::from_le_bytes(length.try_into().expect("the length was split off whole"));
            self.mailbox.deliver(data.split_off(data.len() - length), data);
        }
    }
}

const MAIL_TAG: c_int = 1;
const GROUP_TAG: c_int = 2;

impl Pending {
    fn is_done(&mut self) -> bool {
        let mut done = 0;
        // SAFETY: the request is live, and only the engine's thread has it.
        unsafe { ffi::MPI_Test(&mut self.request, &mut done, ffi::RSMPI_STATUS_IGNORE) };
        done != 0
    }
}

impl Call {
    /// Starts the collective, and returns the buffer that will hold its result.
    ///
    /// # Safety
    /// `self`, `data` and the result must live until `request` completes, and `data` must have the
    /// size that the counts say and be [`Aligned`].
    unsafe fn start(&self, group: MPI_Comm, data: &[u8], request: &mut MPI_Request) -> Aligned {
        let result_bytes = match self {
            Self::AllReduce { .. } => data.len(),
            Self::ReduceScatter { dtype, counts, rank } => counts[*rank] as usize * dtype.bytes(),
            Self::AllGather(received) | Self::AllToAll { received, .. } => received.total,
        };
        let mut result = Aligned::new(vec![0; result_bytes]);
        let from = data.as_ptr().cast();
        let to = result.bytes_mut().as_mut_ptr().cast();
        // SAFETY: the caller's promise.
        unsafe {
            let byte = ffi::RSMPI_UINT8_T;
            match self {
                Self::AllReduce { dtype, reducer } => {
                    let count = (data.len() / dtype.bytes()) as c_int;
                    ffi::MPI_Iallreduce(
                        from,
                        to,
                        count,
                        datatype(*dtype),
                        operation(*dtype, *reducer),
                        group,
                        request,
                    )
                }
                Self::ReduceScatter { dtype, counts, .. } => {
                    let sum = operation(*dtype, Reducer::Sum);
                    ffi::MPI_Ireduce_scatter(
                        from,
                        to,
                        counts.as_ptr(),
                        datatype(*dtype),
                        sum,
                        group,
                        request,
                    )
                }
                Self::AllGather(parts) => {
                    let counts = parts.counts.as_ptr();
                    let starts = parts.starts.as_ptr();
                    ffi::MPI_Iallgatherv(
                        from,
                        data.len() as c_int,
                        byte,
                        to,
                        counts,
                        starts,
                        byte,
                        group,
                        request,
                    )
                }
                Self::AllToAll { sent, received } => {
                    let [sent, received] = [sent, received]
                        .map(|parts| (parts.counts.as_ptr(), parts.starts.as_ptr()));
                    ffi::MPI_Ialltoallv(
                        from, sent.0, sent.1, byte, to, received.0, received.1, byte, group,
                        request,
                    )
                }
            };
        }
        result
    }
}

fn datatype(dtype: DType) -> MPI_Datatype {
    // SAFETY: these are constants of the library.
    unsafe {
        match dtype {
            DType::Bool | DType::U8 => ffi::RSMPI_UINT8_T,
            DType::I8 => ffi::RSMPI_INT8_T,
            DType::I16 => ffi::RSMPI_INT16_T,
            DType::I32 => ffi::RSMPI_INT32_T,
            DType::I64 => ffi::RSMPI_INT64_T,
            DType::U16 => ffi::RSMPI_UINT16_T,
            DType::U32 => ffi::RSMPI_UINT32_T,
            DType::U64 => ffi::RSMPI_UINT64_T,
            DType::F32 => ffi::RSMPI_FLOAT,
            DType::F64 => ffi::RSMPI_DOUBLE,
            DType::F16 | DType::BF16 => unreachable!("groups refuse to reduce 16-bit floats"),
        }
    }
}

fn operation(dtype: DType, reducer: Reducer) -> MPI_Op {
    // SAFETY: these are constants of the library.
    unsafe {
        match (reducer, dtype) {
            (Reducer::Max, _) | (Reducer::Sum, DType::Bool) => ffi::RSMPI_MAX,
            (Reducer::Min, _) => ffi::RSMPI_MIN,
            (Reducer::Product, _) => ffi::RSMPI_PROD,
            (Reducer::Sum | Reducer::Region, _) => ffi::RSMPI_SUM,
        }
    }
}
