//! Every driver entry point that we hook. Exports, `dlsym` and `cuGetProcAddress` all go by it.
//!
//! Each ABI variant is a row of its own. The 32-bit variants from before CUDA 3.2 have none.

#![allow(non_snake_case, non_camel_case_types)]

use crate::abi::*;
use crate::entry::{Entry, Hook, hook_table};
use crate::hooks::copies::End;
use crate::hooks::{
    arrays, code, contexts, copies, graphs, managed, memory, streams, virtual_memory,
};
use crate::lookup::resolver;
use crate::pooling::{Memory, bounds, free, ipc, marks, peers, queries};
use crate::session;
use gpumemtrace_capture::{CopyFlags, MemoryKind, Op, OverheadCause, Space, SyncScope};
use std::ffi::c_char;

/// A pointer that we pass on without looking at it.
type Opaque = usize;
type Out = Arg<u64>;
type Pointers = Arg<Arg<u64>>;

hook_table! { |call|
    cuInit @ 2000 (flags: u32) untraced => session::start_after(call());
    cuGetProcAddress @ 11030 (name: *const c_char, out: Arg<usize>, version: i32, flags: u64) untraced
        => resolver::substitute(call(), name, out, version, flags);
    cuGetProcAddress_v2 @ 12000
        (name: *const c_char, out: Arg<usize>, version: i32, flags: u64, found: Opaque) untraced
        => resolver::substitute(call(), name, out, version, flags);

    // Device and host memory
    cuMemAlloc_v2 @ 3020 (out: Out, size: u64) => memory::alloc_poolable(call, Memory::Device, out, size);
    cuMemAllocPitch_v2 @ 3020 (out: Out, pitch: Out, width: u64, height: u64, element: u32)
        => memory::alloc_pitched(call, out, pitch, width, height);
    cuMemFree_v2 @ 3020 (address: u64) => memory::free(call, Space::Linear, address),
        pool => free::device(call, address);
    cuMemAllocHost_v2 @ 3020 (out: Out, size: u64) => memory::alloc_poolable(call, Memory::Pinned(0), out, size);
    cuMemHostAlloc @ 2020 (out: Out, size: u64, flags: u32)
        => memory::alloc_poolable(call, Memory::Pinned(flags), out, size);
    cuMemFreeHost @ 2000 (address: u64) => memory::free(call, Space::Linear, address),
        pool => free::pinned(call, address);
    cuMemHostRegister @ 4000 (address: u64, size: u64, flags: u32) => memory::register(call, address, size, flags);
    cuMemHostRegister_v2 @ 6050 (address: u64, size: u64, flags: u32) => memory::register(call, address, size, flags);
    cuMemHostUnregister @ 4000 (address: u64) => memory::free(call, Space::Registered, address);

    // Managed memory
    cuMemAllocManaged @ 6000 (out: Out, size: u64, flags: u32) => managed::alloc(call, out, size, flags);
    cuMemAdvise @ 8000 (address: u64, size: u64, advice: u32, device: i32)
        => managed::advise(call, address, size, advice, Some(device)), pool => marks::advise(call, address);
    cuMemAdvise_v2 @ 12020 (address: u64, size: u64, advice: u32, location: Location)
        => managed::advise(call, address, size, advice, location.device()), pool => marks::advise(call, address);
    cuMemPrefetchAsync / cuMemPrefetchAsync_ptsz @ 8000 (address: u64, size: u64, device: i32, stream: Handle)
        => managed::prefetch(call.on(stream), address, size, Some(device));
    cuMemPrefetchAsync_v2 / cuMemPrefetchAsync_v2_ptsz @ 12020
        (address: u64, size: u64, location: Location, flags: u32, stream: Handle)
        => managed::prefetch(call.on(stream), address, size, location.device());
    cuMemPrefetchBatchAsync / cuMemPrefetchBatchAsync_ptsz @ 13000
        (addresses: Out, sizes: Out, count: usize, places: Arg<Location>, firsts: Arg<usize>, place_count: usize,
         flags: u64, stream: Handle)
        => managed::prefetch_batch(call.on(stream), (addresses, sizes, count), (places, firsts, place_count));
    cuMemDiscardAndPrefetchBatchAsync / cuMemDiscardAndPrefetchBatchAsync_ptsz @ 13000
        (addresses: Out, sizes: Out, count: usize, places: Arg<Location>, firsts: Arg<usize>, place_count: usize,
         flags: u64, stream: Handle)
        => managed::prefetch_batch(call.on(stream), (addresses, sizes, count), (places, firsts, place_count));

    // Stream-ordered memory
    cuMemAllocAsync / cuMemAllocAsync_ptsz @ 11020 (out: Out, size: u64, stream: Handle)
        => memory::alloc_async(call.on(stream), out, size, None);
    cuMemAllocFromPoolAsync / cuMemAllocFromPoolAsync_ptsz @ 11020 (out: Out, size: u64, pool: Handle, stream: Handle)
        => memory::alloc_async(call.on(stream), out, size, Some(pool));
    cuMemFreeAsync / cuMemFreeAsync_ptsz @ 11020 (address: u64, stream: Handle)
        => memory::free(call.on(stream), Space::Linear, address), pool => free::in_stream_order(call, address, stream);
    cuMemPoolTrimTo @ 11020 (pool: Handle, keep: u64) => memory::trim(call);
    cuMemPoolDestroy @ 11020 (pool: Handle) => memory::destroy_pool(call, pool);

    // Memory of other processes and APIs
    cuIpcGetMemHandle @ 4010 (out: Arg<IpcHandle>, address: u64) => call.run_and_record(Op::Other),
        pool => ipc::export(call, out, address);
    cuIpcOpenMemHandle @ 4010 (out: Out, handle: IpcHandle, flags: u32) => memory::import(call, out, None),
        always => ipc::open(call, out, handle, flags);
    cuIpcOpenMemHandle_v2 @ 11000 (out: Out, handle: IpcHandle, flags: u32) => memory::import(call, out, None),
        always => ipc::open(call, out, handle, flags);
    cuIpcCloseMemHandle @ 4010 (address: u64) => memory::free(call, Space::Linear, address),
        always => ipc::close(call, address);
    cuMemPoolImportPointer @ 11020 (out: Out, pool: Handle, data: Opaque) => memory::import(call, out, None);
    cuExternalMemoryGetMappedBuffer @ 10000 (out: Out, external: Handle, offset_and_size: Arg<u64>)
        => memory::import(call, out, Some(offset_and_size.at(1)));

    // Virtual memory
    cuMemCreate @ 10020 (out: Out, size: u64, properties: Arg<AllocationProperties>, flags: u64)
        => virtual_memory::create(call, out, size, properties.get().location);
    cuMemImportFromShareableHandle @ 10020 (out: Out, shared: Opaque, kind: u32)
        => memory::alloc(call, MemoryKind::ImportedHandle, out, 0);
    cuMemRetainAllocationHandle @ 11000 (out: Out, address: u64) => virtual_memory::retain(call, out),
        pool => call.refuse_if_pooled(address);
    cuMemRelease @ 10020 (handle: u64) => memory::free(call, Space::Handle, handle);
    cuMemMap @ 10020 (address: u64, size: u64, offset: u64, handle: u64, flags: u64)
        => call.run_and_record(Op::Map { address, size, handle });
    cuMemUnmap @ 10020 (address: u64, size: u64) => call.run_release(Op::Unmap { address, size });

    // Arrays
    cuArrayCreate_v2 @ 3020 (out: Out, shape: Arg<Array2d>) => arrays::create(call, out, shape.get().into(), 1);
    cuArray3DCreate_v2 @ 3020 (out: Out, shape: Arg<Array3d>) => arrays::create(call, out, shape.get(), 1);
    cuMipmappedArrayCreate @ 5000 (out: Out, shape: Arg<Array3d>, levels: u32)
        => arrays::create(call, out, shape.get(), levels);
    cuArrayDestroy @ 2000 (array: Handle) => memory::free(call, Space::Array, array);
    cuMipmappedArrayDestroy @ 5000 (array: Handle) => memory::free(call, Space::Array, array);

    // Graphs
    cuGraphAddMemAllocNode @ 11040 (out: Out, graph: Handle, after: Opaque, count: usize, node: Arg<AllocNode>)
        => graphs::add_alloc_node(call, || node.get());
    cuGraphAddMemFreeNode @ 11040 (out: Out, graph: Handle, after: Opaque, count: usize, address: u64)
        => memory::free(call, Space::Linear, address);
    cuGraphAddNode @ 12020 (out: Out, graph: Handle, after: Opaque, count: usize, node: Arg<GraphNode>)
        => graphs::add_node(call, node);
    cuGraphAddNode_v2 @ 12030 (out: Out, graph: Handle, after: Opaque, edges: Opaque, count: usize, node: Arg<GraphNode>)
        => graphs::add_node(call, node);
    cuGraphInstantiate @ 10000 (out: Out, graph: Handle, failed: Opaque, log: Opaque, size: usize)
        => call.run_measured(OverheadCause::Graph, Op::Other);
    cuGraphInstantiate_v2 @ 11000 (out: Out, graph: Handle, failed: Opaque, log: Opaque, size: usize)
        => call.run_measured(OverheadCause::Graph, Op::Other);
    cuGraphInstantiateWithFlags @ 11040 (out: Out, graph: Handle, flags: u64)
        => call.run_measured(OverheadCause::Graph, Op::Other);
    cuGraphInstantiateWithParams / cuGraphInstantiateWithParams_ptsz @ 12000 (out: Out, graph: Handle, parameters: Opaque)
        => call.run_measured(OverheadCause::Graph, Op::Other);
    cuGraphExecDestroy @ 10000 (graph: Handle) => call.run_measured(OverheadCause::Graph, Op::Other);
    cuGraphUpload / cuGraphUpload_ptsz @ 11010 (graph: Handle, stream: Handle) => code::launch(call.on(stream), None);
    cuGraphLaunch / cuGraphLaunch_ptsz @ 10000 (graph: Handle, stream: Handle) => code::launch(call.on(stream), None);
    cuDeviceGraphMemTrim @ 11040 (device: i32) => memory::trim(call);

    // Blocking copies
    cuMemcpy / cuMemcpy_ptds @ 4000 (to: u64, from: u64, bytes: u64)
        => copies::linear(call, End::Any(from), End::Any(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyPeer / cuMemcpyPeer_ptds @ 4000 (to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: u64)
        => copies::linear(call, End::Peer(from, from_context), End::Peer(to, to_context), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyHtoD_v2 / cuMemcpyHtoD_v2_ptds @ 3020 (to: u64, from: u64, bytes: u64)
        => copies::linear(call, End::Host(from), End::Device(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyDtoH_v2 / cuMemcpyDtoH_v2_ptds @ 3020 (to: u64, from: u64, bytes: u64)
        => copies::linear(call, End::Device(from), End::Host(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyDtoD_v2 / cuMemcpyDtoD_v2_ptds @ 3020 (to: u64, from: u64, bytes: u64)
        => copies::linear(call, End::Device(from), End::Device(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyDtoA_v2 / cuMemcpyDtoA_v2_ptds @ 3020 (to: Handle, offset: u64, from: u64, bytes: u64)
        => copies::linear(call, End::Device(from), End::Array(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from], bytes);
    cuMemcpyAtoD_v2 / cuMemcpyAtoD_v2_ptds @ 3020 (to: u64, from: Handle, offset: u64, bytes: u64)
        => copies::linear(call, End::Array(from), End::Device(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [to], bytes);
    cuMemcpyHtoA_v2 / cuMemcpyHtoA_v2_ptds @ 3020 (to: Handle, offset: u64, from: u64, bytes: u64)
        => copies::linear(call, End::Host(from), End::Array(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [from], bytes);
    cuMemcpyAtoH_v2 / cuMemcpyAtoH_v2_ptds @ 3020 (to: u64, from: Handle, offset: u64, bytes: u64)
        => copies::linear(call, End::Array(from), End::Host(to), bytes, CopyFlags::NONE),
        pool => bounds::linear(call, [to], bytes);
    cuMemcpyAtoA_v2 / cuMemcpyAtoA_v2_ptds @ 3020 (to: Handle, to_offset: u64, from: Handle, offset: u64, bytes: u64)
        => copies::linear(call, End::Array(from), End::Array(to), bytes, CopyFlags::NONE);
    cuMemcpy2D_v2 / cuMemcpy2D_v2_ptds @ 3020 (copy: Arg<Copy2d>) => copies::planar(call, copy.get(), CopyFlags::NONE),
        pool => bounds::planar(call, copy.get());
    cuMemcpy2DUnaligned_v2 / cuMemcpy2DUnaligned_v2_ptds @ 3020 (copy: Arg<Copy2d>)
        => copies::planar(call, copy.get(), CopyFlags::NONE), pool => bounds::planar(call, copy.get());
    cuMemcpy3D_v2 / cuMemcpy3D_v2_ptds @ 3020 (copy: Arg<Copy3d>) => copies::solid(call, copy.get(), CopyFlags::NONE),
        pool => bounds::solid(call, copy.get());
    cuMemcpy3DPeer / cuMemcpy3DPeer_ptds @ 4000 (copy: Arg<Copy3d>) => copies::solid(call, copy.get(), CopyFlags::NONE),
        pool => bounds::solid(call, copy.get());

    // Asynchronous copies
    cuMemcpyAsync / cuMemcpyAsync_ptsz @ 4000 (to: u64, from: u64, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Any(from), End::Any(to), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyPeerAsync / cuMemcpyPeerAsync_ptsz @ 4000
        (to: u64, to_context: Handle, from: u64, from_context: Handle, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Peer(from, from_context), End::Peer(to, to_context), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyHtoDAsync_v2 / cuMemcpyHtoDAsync_v2_ptsz @ 3020 (to: u64, from: u64, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Host(from), End::Device(to), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyDtoHAsync_v2 / cuMemcpyDtoHAsync_v2_ptsz @ 3020 (to: u64, from: u64, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Device(from), End::Host(to), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyDtoDAsync_v2 / cuMemcpyDtoDAsync_v2_ptsz @ 3020 (to: u64, from: u64, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Device(from), End::Device(to), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [from, to], bytes);
    cuMemcpyHtoAAsync_v2 / cuMemcpyHtoAAsync_v2_ptsz @ 3020 (to: Handle, offset: u64, from: u64, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Host(from), End::Array(to), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [from], bytes);
    cuMemcpyAtoHAsync_v2 / cuMemcpyAtoHAsync_v2_ptsz @ 3020 (to: u64, from: Handle, offset: u64, bytes: u64, stream: Handle)
        => copies::linear(call.on(stream), End::Array(from), End::Host(to), bytes, CopyFlags::ASYNC),
        pool => bounds::linear(call, [to], bytes);
    cuMemcpy2DAsync_v2 / cuMemcpy2DAsync_v2_ptsz @ 3020 (copy: Arg<Copy2d>, stream: Handle)
        => copies::planar(call.on(stream), copy.get(), CopyFlags::ASYNC), pool => bounds::planar(call, copy.get());
    cuMemcpy3DAsync_v2 / cuMemcpy3DAsync_v2_ptsz @ 3020 (copy: Arg<Copy3d>, stream: Handle)
        => copies::solid(call.on(stream), copy.get(), CopyFlags::ASYNC), pool => bounds::solid(call, copy.get());
    cuMemcpy3DPeerAsync / cuMemcpy3DPeerAsync_ptsz @ 4000 (copy: Arg<Copy3d>, stream: Handle)
        => copies::solid(call.on(stream), copy.get(), CopyFlags::ASYNC), pool => bounds::solid(call, copy.get());
    cuMemcpyBatchAsync / cuMemcpyBatchAsync_ptsz @ 12080
        (to: Out, from: Out, sizes: Out, count: usize, attributes: Opaque, firsts: Opaque, attribute_count: usize,
         failed: Opaque, stream: Handle)
        => copies::batch(call.on(stream), from, to, sizes, count),
        pool => bounds::batch(call, [from, to], sizes, count);
    cuMemcpyBatchAsync_v2 / cuMemcpyBatchAsync_v2_ptsz @ 13000
        (to: Out, from: Out, sizes: Out, count: usize, attributes: Opaque, firsts: Opaque, attribute_count: usize,
         stream: Handle)
        => copies::batch(call.on(stream), from, to, sizes, count),
        pool => bounds::batch(call, [from, to], sizes, count);
    cuMemcpy3DBatchAsync / cuMemcpy3DBatchAsync_ptsz @ 12080
        (count: usize, list: Arg<BatchCopy3d>, failed: Opaque, flags: u64, stream: Handle)
        => copies::solid_batch(call.on(stream), list, count), pool => bounds::solid_batch(call, list, count);
    cuMemcpy3DBatchAsync_v2 / cuMemcpy3DBatchAsync_v2_ptsz @ 13000
        (count: usize, list: Arg<BatchCopy3d>, flags: u64, stream: Handle)
        => copies::solid_batch(call.on(stream), list, count), pool => bounds::solid_batch(call, list, count);

    // Synchronisation
    cuCtxSynchronize @ 2000 () => call.run_and_record(Op::Sync { scope: SyncScope::Context });
    cuCtxSynchronize_v2 @ 13000 (context: Handle) => contexts::synchronize(call, context);
    cuStreamSynchronize / cuStreamSynchronize_ptsz @ 2000 (stream: Handle)
        => call.on(stream).run_and_record(Op::Sync { scope: SyncScope::Stream });
    cuEventSynchronize @ 2000 (event: Handle) => call.run_and_record(Op::Sync { scope: SyncScope::Event });

    // Contexts
    cuCtxCreate_v2 @ 3020 (out: Out, flags: u32, device: i32) => contexts::create(call, out, device);
    cuCtxCreate_v3 @ 11040 (out: Out, affinity: Opaque, count: i32, flags: u32, device: i32)
        => contexts::create(call, out, device);
    cuCtxCreate_v4 @ 12050 (out: Out, parameters: Opaque, flags: u32, device: i32) => contexts::create(call, out, device);
    cuCtxDestroy @ 2000 (context: Handle) => contexts::destroy(call, context), pool => call.forward_once();
    cuCtxDestroy_v2 @ 4000 (context: Handle) => contexts::destroy(call, context), pool => call.forward_once();
    cuCtxAttach @ 2000 (out: Out, flags: u32) => contexts::attach(call, out);
    cuCtxDetach @ 2000 (context: Handle) => contexts::detach(call, context), pool => call.forward_once();
    cuDevicePrimaryCtxRetain @ 7000 (out: Out, device: i32) => contexts::retain_primary(call, out, device);
    cuDevicePrimaryCtxRelease @ 7000 (device: i32) => contexts::release_primary(call, device),
        pool => call.forward_once();
    cuDevicePrimaryCtxRelease_v2 @ 11000 (device: i32) => contexts::release_primary(call, device),
        pool => call.forward_once();
    cuDevicePrimaryCtxReset @ 7000 (device: i32) => contexts::reset_primary(call, device), pool => call.forward_once();
    cuDevicePrimaryCtxReset_v2 @ 11000 (device: i32) => contexts::reset_primary(call, device),
        pool => call.forward_once();
    cuCtxSetLimit @ 3010 (limit: u32, value: u64)
        => call.run_measured(OverheadCause::Limit, Op::SetLimit { limit: limit as u8, value });

    // Streams
    cuStreamCreate @ 2000 (out: Out, flags: u32) => streams::create(call, out, flags);
    cuStreamCreateWithPriority @ 5050 (out: Out, flags: u32, priority: i32) => streams::create(call, out, flags);
    cuGreenCtxStreamCreate @ 12050 (out: Out, context: Handle, flags: u32, priority: i32)
        => streams::create(call, out, flags);
    cuStreamDestroy @ 2000 (stream: Handle) => streams::destroy(call.on(stream));
    cuStreamDestroy_v2 @ 4000 (stream: Handle) => streams::destroy(call.on(stream));
    cuStreamBeginCapture / cuStreamBeginCapture_ptsz @ 10000 (stream: Handle) => streams::begin_capture(call.on(stream));
    cuStreamBeginCapture_v2 / cuStreamBeginCapture_v2_ptsz @ 10010 (stream: Handle, mode: u32)
        => streams::begin_capture(call.on(stream));
    cuStreamBeginCaptureToGraph / cuStreamBeginCaptureToGraph_ptsz @ 12030
        (stream: Handle, graph: Handle, after: Opaque, edges: Opaque, count: usize, mode: u32)
        => streams::begin_capture(call.on(stream));
    cuStreamEndCapture / cuStreamEndCapture_ptsz @ 10000 (stream: Handle, out: Out) => streams::end_capture(call.on(stream)),
        pool => call.forward_once();

    // Modules
    cuModuleLoad @ 2000 (out: Out, path: Opaque) => code::load(call);
    cuModuleLoadData @ 2000 (out: Out, image: Opaque) => code::load(call);
    cuModuleLoadDataEx @ 2010 (out: Out, image: Opaque, count: u32, options: Opaque, values: Opaque) => code::load(call);
    cuModuleLoadFatBinary @ 2000 (out: Out, image: Opaque) => code::load(call);
    cuLibraryLoadData @ 12000
        (out: Out, image: Opaque, jit: Opaque, jit_values: Opaque, jit_count: u32, options: Opaque, values: Opaque, count: u32)
        => code::load(call);
    cuLibraryLoadFromFile @ 12000
        (out: Out, path: Opaque, jit: Opaque, jit_values: Opaque, jit_count: u32, options: Opaque, values: Opaque, count: u32)
        => code::load(call);
    cuModuleUnload @ 2000 (module: Handle) => call.run_measured(OverheadCause::Code, Op::ModuleUnload);
    cuLibraryUnload @ 12000 (library: Handle) => call.run_measured(OverheadCause::Code, Op::ModuleUnload);

    // Under lazy loading, the first of these to name a kernel or module brings its code to the device.
    cuModuleGetFunction @ 2000 (out: Out, module: Handle, name: u64) => code::touch(call, module ^ name.rotate_left(32));
    cuModuleGetGlobal_v2 @ 3020 (out: Out, size: Out, module: Handle, name: Opaque) => code::touch(call, module);
    cuLibraryGetModule @ 12000 (out: Out, library: Handle) => code::touch(call, library);
    cuLibraryGetGlobal @ 12000 (out: Out, size: Out, library: Handle, name: Opaque) => code::touch(call, library);
    cuKernelGetFunction @ 12000 (out: Out, kernel: Handle) => code::touch(call, kernel);
    cuKernelGetAttribute @ 12000 (out: Opaque, attribute: u32, kernel: Handle, device: i32) => code::touch(call, kernel);
    cuKernelSetAttribute @ 12000 (attribute: u32, value: i32, kernel: Handle, device: i32) => code::touch(call, kernel);
    cuFuncLoad @ 12040 (kernel: Handle) => code::touch(call, kernel);
    cuFuncGetAttribute @ 2020 (out: Opaque, attribute: u32, kernel: Handle) => code::touch(call, kernel);
    cuFuncSetAttribute @ 9000 (kernel: Handle, attribute: u32, value: i32) => code::touch(call, kernel);
    cuOccupancyMaxActiveBlocksPerMultiprocessorWithFlags @ 7000
        (out: Opaque, kernel: Handle, block: i32, shared: usize, flags: u32) => code::touch(call, kernel);

    // Launches
    cuLaunchKernel / cuLaunchKernel_ptsz @ 4000
        (kernel: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32,
         stream: Handle, each: Pointers, extra: Pointers)
        => managed::launch(call.on(stream), kernel, each, extra);
    cuLaunchKernelEx / cuLaunchKernelEx_ptsz @ 11060 (config: Arg<LaunchConfig>, kernel: Handle, each: Pointers, extra: Pointers)
        => managed::launch(call.on(config.get().stream), kernel, each, extra);
    cuLaunchCooperativeKernel / cuLaunchCooperativeKernel_ptsz @ 9000
        (kernel: Handle, grid_x: u32, grid_y: u32, grid_z: u32, block_x: u32, block_y: u32, block_z: u32, shared: u32,
         stream: Handle, each: Pointers)
        => managed::launch(call.on(stream), kernel, each, Arg::default());
    cuLaunchCooperativeKernelMultiDevice @ 9000 (list: Opaque, count: u32, flags: u32) => code::launch(call, None);
    cuLaunch @ 2000 (kernel: Handle) => code::launch(call, Some(kernel));
    cuLaunchGrid @ 2000 (kernel: Handle, width: i32, height: i32) => code::launch(call, Some(kernel));
    cuLaunchGridAsync @ 2000 (kernel: Handle, width: i32, height: i32, stream: Handle)
        => code::launch(call.on(stream), Some(kernel));

    // Calls that only the pool needs to see
    cuMemGetInfo_v2 @ 3020 (free: Out, total: Out) untraced => call(), pool => queries::memory_info(call, free);
    cuMemGetAddressRange_v2 @ 3020 (start: Out, size: Out, address: u64) untraced => call(),
        pool => queries::address_range(call, start, size, address);
    cuPointerGetAttribute @ 4000 (result: Out, attribute: u32, address: u64) untraced => call(),
        pool => queries::attribute(call, result, attribute, address);
    cuPointerGetAttributes @ 7000 (count: u32, attributes: Arg<u32>, results: Arg<Out>, address: u64) untraced => call(),
        pool => queries::attributes(call, count, attributes, results, address);
    cuStreamAttachMemAsync / cuStreamAttachMemAsync_ptsz @ 6000 (stream: Handle, address: u64, size: u64, flags: u32)
        untraced => call(), pool => marks::spoil(call, address);
    cuCtxEnablePeerAccess @ 4000 (owner: Handle, flags: u32) untraced => call(), pool => peers::change(call, owner, true);
    cuCtxDisablePeerAccess @ 4000 (owner: Handle) untraced => call(), pool => peers::change(call, owner, false);
    cuMemsetD8_v2 / cuMemsetD8_v2_ptds @ 3020 (to: u64, value: u8, count: u64)
        untraced => call(), pool => bounds::fill(call, to, 1, count, (1, 0));
    cuMemsetD8Async / cuMemsetD8Async_ptsz @ 3020 (to: u64, value: u8, count: u64, stream: Handle)
        untraced => call(), pool => bounds::fill(call, to, 1, count, (1, 0));
    cuMemsetD2D8_v2 / cuMemsetD2D8_v2_ptds @ 3020 (to: u64, pitch: u64, value: u8, count: u64, height: u64)
        untraced => call(), pool => bounds::fill(call, to, 1, count, (height, pitch));
    cuMemsetD2D8Async / cuMemsetD2D8Async_ptsz @ 3020 (to: u64, pitch: u64, value: u8, count: u64, height: u64, stream: Handle)
        untraced => call(), pool => bounds::fill(call, to, 1, count, (height, pitch));
    cuMemsetD16_v2 / cuMemsetD16_v2_ptds @ 3020 (to: u64, value: u16, count: u64)
        untraced => call(), pool => bounds::fill(call, to, 2, count, (1, 0));
    cuMemsetD16Async / cuMemsetD16Async_ptsz @ 3020 (to: u64, value: u16, count: u64, stream: Handle)
        untraced => call(), pool => bounds::fill(call, to, 2, count, (1, 0));
    cuMemsetD2D16_v2 / cuMemsetD2D16_v2_ptds @ 3020 (to: u64, pitch: u64, value: u16, count: u64, height: u64)
        untraced => call(), pool => bounds::fill(call, to, 2, count, (height, pitch));
    cuMemsetD2D16Async / cuMemsetD2D16Async_ptsz @ 3020 (to: u64, pitch: u64, value: u16, count: u64, height: u64, stream: Handle)
        untraced => call(), pool => bounds::fill(call, to, 2, count, (height, pitch));
    cuMemsetD32_v2 / cuMemsetD32_v2_ptds @ 3020 (to: u64, value: u32, count: u64)
        untraced => call(), pool => bounds::fill(call, to, 4, count, (1, 0));
    cuMemsetD32Async / cuMemsetD32Async_ptsz @ 3020 (to: u64, value: u32, count: u64, stream: Handle)
        untraced => call(), pool => bounds::fill(call, to, 4, count, (1, 0));
    cuMemsetD2D32_v2 / cuMemsetD2D32_v2_ptds @ 3020 (to: u64, pitch: u64, value: u32, count: u64, height: u64)
        untraced => call(), pool => bounds::fill(call, to, 4, count, (height, pitch));
    cuMemsetD2D32Async / cuMemsetD2D32Async_ptsz @ 3020 (to: u64, pitch: u64, value: u32, count: u64, height: u64, stream: Handle)
        untraced => call(), pool => bounds::fill(call, to, 4, count, (height, pitch));
}
