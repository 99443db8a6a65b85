//! A tensor's shards on this process's devices.

use std::fmt;
use std::ops::Range;
use std::sync::{Arc, Weak};

use meshloom_backend::Buffer;
use meshloom_ir::{Builder, Literal, Op, Type};
use meshloom_mesh::Device;
use meshloom_sharding::Placement;
use smallvec::SmallVec;

use crate::source::{elements, overlap};
use crate::{
    Computation, DataSource, Error, Metric, Region, Resident, Result, Runtime, copy_overlap,
};

/// A tensor on devices. It holds only this process's shards, and clones share them.
#[derive(Clone)]
pub struct Array {
    pub(crate) layout: Arc<Layout>,
    /// Sorted by device, so that equal placements agree on the order.
    pub(crate) buffers: SmallVec<[Buffer; 2]>,
}

/// What every array from one output of a program has in common.
pub(crate) struct Layout {
    ty: Type,
    placement: Placement,
    /// For each buffer, the part of the tensor that it holds.
    regions: Vec<Vec<Range<usize>>>,
    runtime: Weak<crate::runtime::Shared>,
    client: Box<dyn meshloom_backend::Client>,
}

/// One device's part of a tensor, without padding.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Shard {
    /// The device that holds it.
    pub device: Device,
    /// The indices that it covers in each dimension.
    pub indices: Vec<Range<usize>>,
    /// Its elements.
    pub data: Literal,
}

impl Layout {
    pub(crate) fn new(runtime: &Runtime, ty: Type, placement: Placement) -> Arc<Self> {
        let region = |(_, position)| placement.sharding().region(&ty.shape, position);
        let regions = runtime.local_devices(placement.mesh()).into_iter().map(region).collect();
        let client = runtime.shared.client.clone();
        let runtime = Arc::downgrade(&runtime.shared);
        Arc::new(Self { ty, placement, regions, runtime, client })
    }

    fn padded(&self) -> Type {
        self.ty.with_shape(self.placement.sharding().padded_shape(&self.ty.shape))
    }

    /// The block that a buffer spans, padding included.
    fn span(&self, region: &Region) -> Vec<Range<usize>> {
        region
            .iter()
            .zip(self.padded().shape)
            .map(|(range, size)| range.start..range.start + size)
            .collect()
    }

    fn time<T>(&self, metric: Metric, work: impl FnOnce() -> T) -> T {
        match self.runtime.upgrade() {
            Some(runtime) => runtime.metrics.time(metric, work),
            None => work(),
        }
    }

    fn upload(&self, device: Device, region: &Region, source: &dyn DataSource) -> Result<Buffer> {
        let span = self.span(region);
        let width = self.ty.dtype.bytes();
        // In tests padding holds NaN, so that a program that lets it through is caught.
        let padding = if cfg!(debug_assertions) && self.ty.dtype.is_float() { 0xff } else { 0 };
        let fill = |bytes: &mut [u8]| {
            let length = elements(region) * width;
            if length == 0 || region.get(1..) == span.get(1..) {
                bytes[length..].fill(padding);
                return if length == 0 {
                    Ok(())
                } else {
                    source.read(region, &mut bytes[..length])
                };
            }
            let mut dense = Literal::try_zeros(
                self.ty.with_shape(Vec::from_iter(region.iter().map(Range::len))),
            )?;
            source.read(region, dense.bytes_mut())?;
            bytes.fill(padding);
            copy_overlap((dense.bytes(), region), (bytes, &span), region, width);
            Ok(())
        };
        let mut filled = Ok(());
        let buffer = self.time(Metric::TransferToDeviceTime, || {
            self.client.upload(device, &self.padded(), &mut |bytes| {
                filled = fill(bytes);
                Ok(())
            })
        });
        filled.and(Ok(buffer?))
    }
}

impl Array {
    /// Reads each local device's part of a tensor of type `ty` from `source`.
    pub fn from_source(
        runtime: &Runtime,
        ty: &Type,
        source: &dyn DataSource,
        placement: &Placement,
    ) -> Result<Self> {
        Self::assemble(runtime, ty, placement, |layout, device, region| {
            layout.upload(device, region, source)
        })
    }

    /// Copies each local device's part of `data` to it.
    pub fn from_literal(runtime: &Runtime, data: &Literal, placement: &Placement) -> Result<Self> {
        Self::from_source(runtime, data.ty(), data, placement)
    }

    /// A tensor of type `ty` from one unpadded piece for each local device, in the mesh's order.
    pub fn from_shards(
        runtime: &Runtime,
        ty: &Type,
        pieces: &[Literal],
        placement: &Placement,
    ) -> Result<Self> {
        let mut local = runtime.local_devices(placement.mesh());
        local.sort_by_key(|&(_, position)| position);
        let wanted = |&(_, position): &(Device, usize)| {
            ty.with_shape(Vec::from_iter(
                placement.sharding().region(&ty.shape, position).iter().map(Range::len),
            ))
        };
        let wanted: Vec<_> = local.iter().map(wanted).collect();
        let given: Vec<_> = pieces.iter().map(|piece| piece.ty().clone()).collect();
        if given != wanted {
            let problem = format!("{ty} as {placement} takes the pieces {wanted:?}, not {given:?}");
            return Err(Error::Argument(problem));
        }
        Self::assemble(runtime, ty, placement, |layout, device, region| {
            let place = local.iter().position(|&(candidate, _)| candidate == device);
            let piece = &pieces[place.expect("the device is a local one")];
            layout.upload(device, region, &|_: &Region, out: &mut [u8]| {
                out.copy_from_slice(piece.bytes());
                Ok(())
            })
        })
    }

    /// The type of the whole tensor.
    pub fn ty(&self) -> &Type {
        &self.layout.ty
    }

    /// Which device holds which shard.
    pub fn placement(&self) -> &Placement {
        &self.layout.placement
    }

    /// The local buffers, padded, and sorted by device.
    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    /// Waits until the local shards are computed.
    pub fn wait(&self) -> Result<()> {
        Ok(self.buffers.iter().try_for_each(|buffer| buffer.wait())?)
    }

    /// The shard on `device`, if that is a local device of the placement.
    pub fn shard(&self, device: Device) -> Result<Option<Shard>> {
        let Some(at) = self.buffers.iter().position(|b| b.device() == device) else {
            return Ok(None);
        };
        let indices = self.layout.regions[at].clone();
        let held = self.download(at)?;
        let ty = self.ty().with_shape(Vec::from_iter(indices.iter().map(Range::len)));
        if ty == *held.ty() {
            return Ok(Some(Shard { device, indices, data: held }));
        }
        let mut data = Literal::try_zeros(ty)?;
        let from = (held.bytes(), &self.layout.span(&indices)[..]);
        copy_overlap(from, (data.bytes_mut(), &indices), &indices, self.ty().dtype.bytes());
        Ok(Some(Shard { device, indices, data }))
    }

    /// Every local shard, replicas included, sorted by device.
    pub fn local_shards(&self) -> Result<Vec<Shard>> {
        self.buffers.iter().filter_map(|buffer| self.shard(buffer.device()).transpose()).collect()
    }

    /// The whole tensor on the host. If other processes hold parts of it, all must call this.
    pub fn to_literal(&self) -> Result<Literal> {
        if self.placement().sharding().is_replicated() && !self.buffers.is_empty() {
            return self.download(0);
        }
        let whole = Placement::replicated(self.placement().mesh(), self.ty().rank());
        if self.spans_processes() && *self.placement() != whole {
            return self.to(&Runtime::current()?, &whole)?.to_literal();
        }
        let mut data = Literal::try_zeros(self.ty().clone())?;
        self.read(&whole.sharding().region(&self.ty().shape, 0), data.bytes_mut())?;
        Ok(data)
    }

    /// The same tensor in another placement, perhaps on another backend.
    ///
    /// A shard that is already there is shared, and the others are put together from the blocks
    /// that overlap them. Between processes a compiled program moves the data.
    pub fn to(&self, runtime: &Runtime, placement: &Placement) -> Result<Self> {
        if self.placement() == placement {
            return Ok(self.clone());
        }
        let _span = tracing::debug_span!("reshard", to = %placement).entered();
        let needs_peers = self.spans_processes() && !self.placement().sharding().is_replicated();
        if needs_peers && let Some(from) = self.placement().on(placement.mesh()) {
            let mut b = Builder::new();
            let x = b.input(self.ty().clone());
            let y = b.op(Op::Constrain(placement.sharding().into()), &[x]);
            let mut computation = Computation::new(b.finish([y])?, placement.mesh().clone());
            computation.inputs[0] = (&from).into();
            return Ok(runtime.run(&*runtime.compile(computation)?, vec![self.clone()])?.remove(0));
        }
        Self::assemble(runtime, self.ty(), placement, |layout, device, region| {
            let fits = |buffer: &Buffer| {
                buffer.device().backend() == device.backend() && *buffer.ty() == layout.padded()
            };
            // A buffer that holds just this region can be shared or moved, best one that is there.
            let mut same = None;
            for (buffer, held) in self.buffers.iter().zip(&self.layout.regions) {
                if held[..] == *region && fits(buffer) {
                    same = Some(buffer.clone());
                    if buffer.device() == device {
                        break;
                    }
                }
            }
            match same {
                Some(buffer) if buffer.device() == device => Ok(buffer),
                Some(buffer) => Ok(layout.time(Metric::TransferBetweenDevicesTime, || {
                    layout.client.transfer(buffer, device)
                })?),
                None => layout.upload(device, region, self),
            }
        })
    }

    /// Lets SPMD mode find `holder`, the [`Resident`] that holds this array, if the array is on a
    /// single device. Otherwise `holder` is not called.
    pub fn register(&self, holder: impl FnOnce() -> Weak<dyn Resident>) {
        if self.placement().mesh().size() == 1
            && let Some(runtime) = self.layout.runtime.upgrade()
        {
            runtime.residents.add(holder());
        }
    }

    fn assemble(
        runtime: &Runtime,
        ty: &Type,
        placement: &Placement,
        buffer: impl Fn(&Layout, Device, &Region) -> Result<Buffer>,
    ) -> Result<Self> {
        runtime.owns(placement.mesh())?;
        if placement.sharding().dims.len() != ty.rank() {
            return Err(Error::Argument(format!("{placement} does not fit {ty}")));
        }
        let layout = Layout::new(runtime, ty.clone(), placement.clone());
        let parts = runtime.local_devices(placement.mesh()).into_iter().zip(&layout.regions);
        let buffers = parts
            .map(|((device, _), region)| buffer(&layout, device, region))
            .collect::<Result<_>>()?;
        Ok(Self { layout, buffers })
    }

    fn spans_processes(&self) -> bool {
        self.buffers.len() < self.placement().mesh().size()
    }

    fn download(&self, at: usize) -> Result<Literal> {
        // Waiting for the program is no part of the transfer.
        self.buffers[at].wait()?;
        Ok(self
            .layout
            .time(Metric::TransferFromDeviceTime, || self.layout.client.get(&self.buffers[at]))?)
    }
}

impl DataSource for Array {
    fn read(&self, region: &Region, out: &mut [u8]) -> Result<()> {
        let regions = &self.layout.regions;
        let mut copied = 0;
        for (at, held) in regions.iter().enumerate() {
            if elements(&overlap(held, region)) > 0 && !regions[..at].contains(held) {
                let data = self.download(at)?;
                let span = self.layout.span(held);
                copied += copy_overlap(
                    (data.bytes(), &span),
                    (out, region),
                    held,
                    self.ty().dtype.bytes(),
                );
            }
        }
        if copied < elements(region) {
            return Err(Error::Argument(format!("{region:?} of {self:?} is in another process")));
        }
        Ok(())
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} as {}", self.ty(), self.placement())
    }
}
