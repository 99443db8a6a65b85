//! Logs on standard error, and spans as a Chrome trace.

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::fs::File;
use std::io::{BufWriter, IsTerminal, Write, stderr};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, anyhow};
use serde_json::{Map, Value, json};
use tracing::Subscriber;
use tracing::field::{Field, Visit};
use tracing::span::{Attributes, Id};
use tracing_subscriber::filter::filter_fn;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use tracing_subscriber::registry::LookupSpan;
use tracing_subscriber::{EnvFilter, Layer};

use crate::exit::failure;

/// Runs `work` with `RUST_LOG` obeyed, and with its spans written to `trace`.
pub(crate) fn around(trace: Option<&Path>, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("warn"));
    let log =
        tracing_subscriber::fmt::layer().with_writer(stderr).with_ansi(stderr().is_terminal());
    let chrome = trace.map(Chrome::create).transpose()?;
    let meshloom_only = filter_fn(|span| span.target().starts_with("meshloom"));
    let spans = chrome.clone().map(|chrome| chrome.with_filter(meshloom_only));
    tracing_subscriber::registry().with(log.without_time().with_filter(filter)).with(spans).init();
    let result = work();
    result.and(chrome.map_or(Ok(()), |chrome| chrome.finish().map_err(failure)))
}

/// Writes each span when it closes. One with a `device` goes on that device's track, and any
/// other on its thread's.
#[derive(Clone)]
struct Chrome {
    epoch: Instant,
    output: Arc<Mutex<Output>>,
}

struct Output {
    file: BufWriter<File>,
    /// The tracks that have a name already.
    tracks: BTreeSet<Track>,
    written: std::io::Result<()>,
}

/// A row of the timeline. The trace format groups rows by a process id and a thread id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Track {
    pid: u64,
    tid: u64,
}

/// The process ids under which the host's threads and the devices are grouped.
const HOST_PID: u64 = 0;
const DEVICES_PID: u64 = 1;

struct Open {
    start: Instant,
    fields: Map<String, Value>,
}

impl Chrome {
    fn create(path: &Path) -> Result<Self> {
        // Each process of a job writes a file of its own.
        let rank = ["OMPI_COMM_WORLD_RANK", "SLURM_PROCID"]
            .iter()
            .find_map(|name| std::env::var(name).ok());
        let path = match rank {
            Some(rank) if rank != "0" => path.with_added_extension(rank),
            _ => path.into(),
        };
        let file =
            File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
        let mut file = BufWriter::new(file);
        // The phase `M` is metadata, and `X` is a span with a duration.
        let args = json!({ "name": "devices" });
        let title = json!({ "ph": "M", "name": "process_name", "pid": DEVICES_PID, "args": args });
        let written = write!(file, "[{title}");
        Ok(Self {
            epoch: Instant::now(),
            output: Arc::new(Mutex::new(Output { file, tracks: BTreeSet::new(), written })),
        })
    }

    fn finish(&self) -> Result<()> {
        let mut output = self.output.lock().map_err(|_| anyhow!("a traced thread panicked"))?;
        // Whatever closes after this must not follow the bracket.
        let written = std::mem::replace(&mut output.written, Err(std::io::ErrorKind::Other.into()));
        written
            .and_then(|()| writeln!(output.file, "]"))
            .and_then(|()| output.file.flush())
            .context("cannot write the trace")
    }
}

impl<S: Subscriber + for<'a> LookupSpan<'a>> Layer<S> for Chrome {
    fn on_new_span(&self, attributes: &Attributes<'_>, id: &Id, context: Context<'_, S>) {
        let mut open = Open { start: Instant::now(), fields: Map::new() };
        attributes.record(&mut open);
        if let Some(span) = context.span(id) {
            span.extensions_mut().insert(open);
        }
    }

    fn on_close(&self, id: Id, context: Context<'_, S>) {
        static THREADS: AtomicU64 = AtomicU64::new(0);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Ordering::Relaxed));
        let Some(span) = context.span(&id) else { return };
        let Some(Open { start, fields }) = span.extensions_mut().remove() else { return };
        let track = match fields.get("device").and_then(Value::as_u64) {
            Some(device) => Track { pid: DEVICES_PID, tid: device },
            None => Track { pid: HOST_PID, tid: THREAD.with(|thread| *thread) },
        };
        let Track { pid, tid } = track;
        let microseconds = |time: Duration| time.as_nanos() as f64 / 1e3;
        let event = json!({
            "ph": "X",
            "name": fields.get("op").and_then(Value::as_str).unwrap_or(span.name()),
            "pid": pid,
            "tid": tid,
            "ts": microseconds(start - self.epoch),
            "dur": microseconds(start.elapsed()),
            "args": fields,
        });
        let Ok(mut output) = self.output.lock() else { return };
        if output.tracks.insert(track) {
            let kind = if pid == DEVICES_PID { "device" } else { "host thread" };
            let args = json!({ "name": format!("{kind} {tid}") });
            output.add(
                &json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tid, "args": args }),
            );
        }
        output.add(&event);
    }
}

impl Output {
    fn add(&mut self, event: &Value) {
        if self.written.is_ok() {
            self.written = write!(self.file, ",\n{event}");
        }
    }
}

impl Visit for Open {
    fn record_u64(&mut self, field: &Field, value: u64) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.fields.insert(field.name().into(), value.into());
    }

    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
