//! `chaincrf devices`

use std::io::{self, Write};

use chaincrf::backend::{Cpu, InferenceBackend, Scalar};
use serde_json::{Value, json};

use crate::error::CliResult;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Print the list as JSON
    #[arg(long)]
    json: bool,
}

pub fn run_command(args: &Args) -> CliResult {
    let (mut writer, cpu, (adapters, lines)) = (io::stdout().lock(), Cpu::new(), list_adapters());
    let instruction_sets: Vec<_> =
        Cpu::detect_available().iter().map(Cpu::get_instruction_set_name).collect();
    if args.json {
        let backends = &["scalar", "cpu", "gpu"][..if adapters.is_empty() { 2 } else { 3 }];
        let cpu = json!({
            "instructions": cpu.get_instruction_set_name(),
            "lanes": cpu.get_lane_count(),
            "available": instruction_sets,
            "threads": rayon::current_num_threads(),
        });
        writeln!(writer, "{}", json!({ "backends": backends, "cpu": cpu, "adapters": adapters }))?;
        return Ok(());
    }
    writeln!(writer, "scalar  {}", Scalar.describe_device())?;
    writeln!(writer, "cpu     {}", cpu.describe_device())?;
    writeln!(
        writer,
        "        vectors of {} f32; available instruction sets: {}",
        cpu.get_lane_count(),
        instruction_sets.join(", ")
    )?;
    Ok(lines.iter().try_for_each(|line| writeln!(writer, "{line}"))?)
}

/// Returns the GPU adapters as JSON values and as text lines.
#[cfg(feature = "gpu")]
fn list_adapters() -> (Vec<Value>, Vec<String>) {
    let (adapters, mut lines) = (chaincrf::backend::gpu::list_adapters(), Vec::new());
    for adapter in &adapters {
        let adapter_type = match (adapter.software, adapter.discrete) {
            (true, _) => "software: only --backend gpu selects it",
            (false, true) => "discrete",
            (false, false) => "integrated",
        };
        let bus = adapter.bus_id.as_ref().map(|id| format!(", bus {id}")).unwrap_or_default();
        lines.push(format!(
            "gpu {:<3} {}, {}{bus}, {adapter_type}",
            adapter.index, adapter.name, adapter.api
        ));
        let memory = adapter
            .memory_bytes
            .map(|bytes| format!("{} MiB of memory, ", bytes >> 20))
            .unwrap_or_default();
        let (binding_mib, workgroup_kib) =
            (adapter.binding_bytes >> 20, adapter.workgroup_bytes >> 10);
        lines.push(format!(
            "        {memory}{binding_mib} MiB per binding, {workgroup_kib} KiB per workgroup"
        ));
    }
    if adapters.is_empty() {
        lines.push("gpu     no adapter found; install a Vulkan, Metal or DirectX 12 driver".into());
    }
    (adapters.iter().map(|adapter| json!(adapter)).collect(), lines)
}

#[cfg(not(feature = "gpu"))]
fn list_adapters() -> (Vec<Value>, Vec<String>) {
    (Vec::new(), vec!["gpu     disabled in this build".into()])
}
