//! Lists the adapters and selects one.

use super::visibility::{Card, VISIBLE_DEVICES_VARIABLE, find_visible_cards};
use crate::{Error, Result};

/// The environment variable that selects an adapter when [`Options::device`] is `None`.
const DEVICE_VARIABLE: &str = "CHAINCRF_DEVICE";
const NVIDIA_VENDOR_ID: u32 = 0x10de;

/// The settings for opening a [`Gpu`](crate::backend::gpu::Gpu).
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Options {
    /// An index into [`list_adapters`]. The default is the value of `CHAINCRF_DEVICE`, or else the
    /// first adapter that `CUDA_VISIBLE_DEVICES` allows.
    pub device: Option<usize>,
    /// The maximum number of bytes of device memory to allocate. The default is the driver's limit.
    pub memory: Option<u64>,
    /// Whether an adapter that runs on the CPU is acceptable.
    pub allow_software: bool,
    /// Limits below the adapter's own.
    pub limits: Limits,
    /// Which of the equally suitable adapters to take, counted cyclically. The MPI ranks of one
    /// host pass their local rank, so that they use different cards.
    pub local_rank: usize,
}

impl Options {
    /// The adapter that these options would open.
    pub fn find_adapter(&self) -> Result<Adapter> {
        select_adapter(self).map(|(adapter, _)| adapter)
    }
}

/// How the recursion along the sequences is distributed over the device.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    /// An invocation computes four labels of one sequence.
    Sequences,
    /// An invocation computes four labels of several sequences, as in a register-tiled matrix
    /// product. Not available with edge attributes.
    Product,
    /// Long sequences are split into segments that run in parallel. For up to 64 labels.
    Segments,
}

/// Overrides that make a small job take the code paths of a large one, for tests and measurements.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Limits {
    /// The maximum number of bytes in one binding.
    pub binding: Option<u64>,
    /// The maximum number of tokens in a block of several sequences.
    pub block_tokens: Option<usize>,
    /// The maximum number of recursion steps, and of a token's attributes, in one dispatch.
    pub steps: Option<u32>,
    /// The shape to use wherever the model allows it.
    pub shape: Option<Shape>,
    /// Whether to upload the corpus on every pass, even if it fits on the device.
    pub stream: bool,
}

/// A GPU, or a driver that emulates one.
#[derive(Debug, Clone, PartialEq, Eq, serde::Serialize)]
pub struct Adapter {
    /// The value of [`Options::device`] that selects it.
    pub index: usize,
    /// The name that the driver reports.
    pub name: String,
    /// `Vulkan`, `Metal` or `Dx12`.
    pub api: String,
    /// The driver's name and version.
    pub driver: String,
    /// The PCI address, such as `0000:01:00.0`, if the driver reports it.
    pub bus_id: Option<String>,
    /// Whether it runs on the CPU.
    pub software: bool,
    /// Whether it has its own memory.
    pub discrete: bool,
    /// The size of its memory in bytes, if the driver reports it.
    pub memory_bytes: Option<u64>,
    /// The maximum number of bytes of one buffer that a kernel can bind.
    pub binding_bytes: u64,
    /// The maximum number of bytes of workgroup memory.
    pub workgroup_bytes: u32,
    /// Whether it can time kernels, for [`Gpu::profile`](crate::backend::gpu::Gpu::profile).
    pub timestamps: bool,
}

impl Adapter {
    /// The number of workgroups of `recursion` that occupy a large device of this type.
    pub(in crate::backend::gpu) fn estimate_full_workgroup_count(&self) -> usize {
        match self {
            Self { software: true, .. } => 1,
            Self { discrete: false, .. } => 64,
            Self { .. } => 512,
        }
    }

    /// Adapters with a lower key are preferred.
    fn get_preference_key(&self) -> (bool, bool, bool) {
        // Windows lists a card under both APIs, and Vulkan is the one that the tests cover.
        (self.software, !self.discrete, self.api == "Dx12")
    }
}

/// The machine's adapters: discrete cards in PCI order, then integrated, then software adapters.
pub fn list_adapters() -> Vec<Adapter> {
    enumerate_adapters().into_iter().map(|(adapter, _)| adapter).collect()
}

/// The size of the largest device-local heap. wgpu has no portable query for it.
#[cfg(any(windows, target_os = "linux"))]
fn read_memory_size(raw: &wgpu::Adapter) -> Option<u64> {
    const DEVICE_LOCAL_FLAG: u32 = 1;
    // SAFETY: the handles are only queried, and `raw` keeps them alive meanwhile.
    let properties = unsafe {
        let adapter = raw.as_hal::<wgpu::hal::api::Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties(adapter.raw_physical_device())
    };
    let heaps = properties.memory_heaps_as_slice().iter();
    heaps.filter(|heap| heap.flags.as_raw() & DEVICE_LOCAL_FLAG != 0).map(|heap| heap.size).max()
}

#[cfg(not(any(windows, target_os = "linux")))]
fn read_memory_size(_: &wgpu::Adapter) -> Option<u64> {
    None
}

fn describe_adapter(raw: &wgpu::Adapter) -> Adapter {
    let (info, limits) = (raw.get_info(), raw.limits());
    Adapter {
        index: 0,
        name: info.name,
        api: format!("{:?}", info.backend),
        driver: format!("{} {}", info.driver, info.driver_info).trim().into(),
        bus_id: Some(info.device_pci_bus_id).filter(|bus_id| !bus_id.is_empty()),
        software: info.device_type == wgpu::DeviceType::Cpu,
        discrete: info.device_type == wgpu::DeviceType::DiscreteGpu,
        memory_bytes: read_memory_size(raw),
        binding_bytes: limits.max_storage_buffer_binding_size.min(limits.max_buffer_size),
        workgroup_bytes: limits.max_compute_workgroup_storage_size,
        timestamps: raw.features().contains(wgpu::Features::TIMESTAMP_QUERY),
    }
}

fn enumerate_adapters() -> Vec<(Adapter, wgpu::Adapter)> {
    let backends = wgpu::Backends::PRIMARY & wgpu::Instance::enabled_backend_features();
    if backends.is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    descriptor.backends = backends;
    descriptor.flags = wgpu::InstanceFlags::empty();
    // An allocation must fail while the driver still has free memory, before it spills or crashes.
    descriptor.memory_budget_thresholds.for_resource_creation = Some(95);
    // The fallback, FXC, is unmaintained and restricts barriers in loops, so DirectX requires DXC.
    descriptor.backend_options.dx12.shader_compiler = wgpu::Dx12Compiler::default_dynamic_dxc();
    let instance = wgpu::Instance::new(descriptor);
    let raw_adapters = pollster::block_on(instance.enumerate_adapters(backends));
    let mut adapters =
        Vec::from_iter(raw_adapters.into_iter().map(|raw| (describe_adapter(&raw), raw)));
    // The driver's order depends on the display server and on environment variables.
    adapters.sort_by_key(|(adapter, _)| {
        (adapter.get_preference_key(), adapter.bus_id.clone(), adapter.name.clone())
    });
    adapters.iter_mut().enumerate().for_each(|(index, (adapter, _))| adapter.index = index);
    adapters
}

fn read_device_variable() -> Result<Option<usize>> {
    let value = std::env::var(DEVICE_VARIABLE).ok().filter(|value| !value.is_empty());
    let parse = |value: String| {
        value.parse().map_err(|_| {
            Error::Device(
                format!("{DEVICE_VARIABLE} is {value:?}; expected an adapter index").into(),
            )
        })
    };
    value.map(parse).transpose()
}

/// Removes the NVIDIA cards that `CUDA_VISIBLE_DEVICES` excludes. Returns whether there were any.
fn remove_excluded_cards(adapters: &mut Vec<(Adapter, wgpu::Adapter)>) -> Result<bool> {
    let Ok(setting) = std::env::var(VISIBLE_DEVICES_VARIABLE) else { return Ok(false) };
    let is_nvidia = |raw: &wgpu::Adapter| raw.get_info().vendor == NVIDIA_VENDOR_ID;
    let cards = adapters.iter().filter(|(_, raw)| is_nvidia(raw));
    let cards = cards.map(|(adapter, _)| Card::new(&adapter.name, adapter.bus_id.as_deref()));
    let is_pci_order = std::env::var("CUDA_DEVICE_ORDER").is_ok_and(|order| order == "PCI_BUS_ID");
    let visible = find_visible_cards(cards.collect(), &setting, is_pci_order)?;
    let count = adapters.len();
    adapters.retain(|(adapter, raw)| !is_nvidia(raw) || visible.contains(&adapter.bus_id));
    Ok(adapters.len() < count)
}

pub(super) fn select_adapter(options: &Options) -> Result<(Adapter, wgpu::Adapter)> {
    let requested_index = options.device.map_or_else(read_device_variable, |it| Ok(Some(it)))?;
    let mut adapters = enumerate_adapters();
    let adapter_count = adapters.len();
    let has_excluded_cards = remove_excluded_cards(&mut adapters)?;
    adapters.retain(|(adapter, _)| requested_index.is_none_or(|index| index == adapter.index));
    let best_key = adapters.first().map(|(adapter, _)| adapter.get_preference_key());
    adapters.retain(|(adapter, _)| Some(adapter.get_preference_key()) == best_key);
    let selected = options.local_rank.checked_rem(adapters.len()).map(|k| adapters.swap_remove(k));
    let message = match (selected, requested_index) {
        (Some(selected), _) if options.allow_software || !selected.0.software => {
            return Ok(selected);
        }
        (None, Some(index)) if index >= adapter_count && adapter_count > 0 => {
            format!("there is no adapter {index}; the indices are 0 to {}", adapter_count - 1)
        }
        (None, Some(index)) if has_excluded_cards => {
            format!("{VISIBLE_DEVICES_VARIABLE} excludes adapter {index}")
        }
        (_, None) if has_excluded_cards => format!("{VISIBLE_DEVICES_VARIABLE} excludes every GPU"),
        (Some((adapter, _)), _) => format!("{} is a software adapter", adapter.name),
        (None, _) => "no adapter was found; a Vulkan, Metal or DX12 driver is required".into(),
    };
    Err(Error::Device(message.into()))
}
