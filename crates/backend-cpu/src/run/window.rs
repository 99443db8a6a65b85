//! Pooling, its gradient and depthwise convolutions, a window at a time.
//!
//! All tensors are dense, with the channels last. Padding is skipped, and never built.

use std::ops::Range;
use std::sync::OnceLock;

use meshloom_backend::Result;
use meshloom_ir::{Direction, WindowDim};
use meshloom_kernels::{Isa, Window};

use super::{DeviceThreads, Frame};
use crate::compile::gcd;
use crate::plan::{Task, WindowWork};
use crate::pool::room_for;

pub(super) fn run(
    threads: &mut DeviceThreads<'_>,
    frame: Frame<'_>,
    task: &Task,
    window: &[WindowDim],
    work: WindowWork,
) -> Result<()> {
    let isa = threads.isa;
    let x = frame.read::<f32>(&task.reads[0]);
    let other = task.reads.get(1).map_or(&[][..], |view| frame.read::<f32>(view));
    let out = &task.writes[0];
    let shape = &task.reads[0].shape;
    let channels = shape[window.len()];
    let failure = OnceLock::new();

    if let WindowWork::SelectAndScatter(select) = work {
        // Windows overlap, so threads take whole images: the indices of the first dimensions that
        // do not slide.
        let batch_dims = window.iter().take_while(|window| window.is_trivial()).count();
        let windows = Windows::new(&window[batch_dims..], &shape[batch_dims..])?;
        let images = shape[..batch_dims].iter().product();
        let image_len = x.len() / images;
        let source_len = other.len() / images;
        threads.share(images, image_len + source_len, |_, images| {
            for image in images {
                let part = |len: usize| image * len..(image + 1) * len;
                let totals = frame.write(out, part(image_len));
                totals.fill(0.0);
                let visited = windows.visit(0..windows.count, |at, members| {
                    let window = Window::new(&x[part(image_len)], &members.places);
                    let amounts = &other[part(source_len)][at * channels..][..channels];
                    scatter_to_choice(isa, window, select, amounts, totals);
                });
                if let Err(error) = visited {
                    failure.get_or_init(|| error);
                }
            }
        });
    } else {
        let windows = Windows::new(window, shape)?;
        threads.share(windows.count, windows.most_members * channels, |_, part| {
            let visited = windows.visit(part, |at, members| {
                let window = Window::new(x, &members.places);
                let out = frame.write(out, at * channels..(at + 1) * channels);
                match work {
                    WindowWork::Max => window.max(isa, out),
                    WindowWork::Min => window.min(isa, out),
                    WindowWork::Dot => window.dot(isa, Window::new(other, &members.taps), out),
                    _ => window.sum(isa, out),
                }
            });
            if let Err(error) = visited {
                failure.get_or_init(|| error);
            }
        });
    }
    failure.into_inner().map_or(Ok(()), Err)
}

/// Each comparison gets a loop of its own.
fn scatter_to_choice(
    isa: Isa,
    window: Window<'_>,
    select: Direction,
    amounts: &[f32],
    totals: &mut [f32],
) {
    match select {
        Direction::Ge => window.scatter_to_choice(isa, |a, b| a >= b, amounts, totals),
        Direction::Le => window.scatter_to_choice(isa, |a, b| a <= b, amounts, totals),
        rare => window.scatter_to_choice(isa, |a, b| rare.holds(a, b), amounts, totals),
    }
}

/// All windows over a tensor.
struct Windows {
    dims: Vec<Slide>,
    count: usize,
    most_members: usize,
}

/// The windows along one dimension. The elements in each are evenly spaced, and so are their taps.
struct Slide {
    windows: Vec<Reach>,
    /// The distance between a window's elements in the tensor, and between their taps in a tensor
    /// that is shaped like a window.
    place_step: usize,
    tap_step: usize,
}

/// Where the first element of a window lies, likewise, and how many it has.
#[derive(Clone, Copy, Default)]
struct Reach {
    place: usize,
    tap: usize,
    len: usize,
}

/// The elements of one window, in row-major order.
struct Members {
    places: Vec<usize>,
    taps: Vec<usize>,
}

impl Windows {
    /// `shape` ends with the channels.
    fn new(window: &[WindowDim], shape: &[usize]) -> Result<Self> {
        let mut all = Self { dims: Vec::new(), count: 1, most_members: 1 };
        let mut place_stride = shape[window.len()];
        let mut tap_stride = place_stride;
        for (window, &size) in window.iter().zip(shape).rev() {
            all.dims.insert(0, Slide::new(window, size, place_stride, tap_stride)?);
            all.count *= window.count(size);
            all.most_members *= window.size.min(size);
            place_stride *= size;
            // A pooling's window may be huge, and its taps are not used.
            tap_stride = tap_stride.wrapping_mul(window.size);
        }
        Ok(all)
    }

    /// Calls `visit` with the row-major index and the members of each window in `part`.
    fn visit(&self, part: Range<usize>, mut visit: impl FnMut(usize, &Members)) -> Result<()> {
        let mut members =
            Members { places: room_for(self.most_members)?, taps: room_for(self.most_members)? };
        let mut position = vec![0; self.dims.len()];
        let mut rest = part.start;
        for (at, slide) in position.iter_mut().zip(&self.dims).rev() {
            *at = rest % slide.windows.len();
            rest /= slide.windows.len();
        }
        for index in part {
            members.places.clear();
            members.taps.clear();
            members.list(&self.dims, &position, 0, 0);
            visit(index, &members);
            for (at, slide) in position.iter_mut().zip(&self.dims).rev() {
                *at += 1;
                if *at < slide.windows.len() {
                    break;
                }
                *at = 0;
            }
        }
        Ok(())
    }
}

impl Slide {
    fn new(
        window: &WindowDim,
        size: usize,
        place_stride: usize,
        tap_stride: usize,
    ) -> Result<Self> {
        let step = window.padding.interior + 1;
        let mut windows = room_for(window.count(size))?;
        for at in 0..window.count(size) {
            let mut members = window.members(at, size);
            windows.push(members.next().map_or_else(Reach::default, |first| {
                let distance =
                    (first * step) as i64 + window.padding.low - (at * window.stride) as i64;
                let tap = distance as usize / window.dilation;
                let len = 1 + members.count();
                Reach { place: first * place_stride, tap: tap.wrapping_mul(tap_stride), len }
            }));
        }
        // A step that is never taken may be any length.
        let common = gcd(step, window.dilation);
        let place_step = (window.dilation / common).wrapping_mul(place_stride);
        Ok(Self { windows, place_step, tap_step: (step / common).wrapping_mul(tap_stride) })
    }
}

impl Members {
    /// Adds the elements of the window at `position` along `dims`, from a place and a tap on.
    fn list(&mut self, dims: &[Slide], position: &[usize], place: usize, tap: usize) {
        let Some((slide, inner)) = dims.split_first() else {
            self.places.push(place);
            return self.taps.push(tap);
        };
        let reach = slide.windows[position[0]];
        let mut place = place + reach.place;
        let mut tap = tap.wrapping_add(reach.tap);
        for _ in 0..reach.len {
            if inner.is_empty() {
                self.places.push(place);
                self.taps.push(tap);
            } else {
                self.list(inner, &position[1..], place, tap);
            }
            place = place.wrapping_add(slide.place_step);
            tap = tap.wrapping_add(slide.tap_step);
        }
    }
}
