//! The native module of the Python package, `meshloom._core`.
//!
//! PyTorch sees a device named `meshloom`. Its tensors hold no memory: each of PyTorch's storages stands
//! for a `storage::Storage` with a lazy Meshloom tensor. A training step goes like this:
//!
//! 1. Each ATen op is recorded by its `lower`ing. A view is only sizes and strides, and `view` turns
//!    those into ops when it is read or written.
//! 2. `loss.backward()` puts the recorded forward pass into a gradient op (`backward`).
//! 3. The optimizer's ops are recorded like any others.
//! 4. The next read or forward pass `launch`es all of that as one program, with the old state donated.
//!    `programs` caches the executables, and runs `passes` on a new graph.
//!
//! `session` holds the state between those calls, and only `binding` knows of Python.

#![cfg(feature = "extension")]

mod backward;
mod binding;
mod capture;
mod error;
mod geometry;
mod launch;
mod lower;
mod passes;
mod programs;
mod session;
mod storage;
mod view;
