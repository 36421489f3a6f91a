//! Reads the host and its cards, on a thread of its own: NVML can hang on a card that has failed.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use bulkhead_platform::{HostCounters, available_memory_bytes, host_counters};
use nvml_wrapper::Nvml;
use nvml_wrapper::enum_wrappers::device::{EccCounter, MemoryError, TemperatureSensor};

use crate::NodeInfo;
use crate::record::{Gpu, Host};

const INTERVAL: Duration = Duration::from_secs(2);
const STALE_AFTER: Duration = Duration::from_secs(15);

#[derive(Clone)]
pub(crate) struct Hardware {
    cards: Arc<Mutex<(Instant, Vec<Gpu>)>>,
    /// The counters at the start of the interval over which the processor's use is measured, and the last result.
    cpu: Arc<Mutex<(Instant, HostCounters, f32)>>,
}

impl Hardware {
    pub fn start(node_info: Arc<dyn NodeInfo>) -> std::io::Result<Self> {
        let cards = Arc::new(Mutex::new((Instant::now(), Vec::<Gpu>::new())));
        let shared = Arc::clone(&cards);
        std::thread::Builder::new().name("nvml".into()).spawn(move || {
            let mut nvml = None;
            let mut gpus = Vec::<Gpu>::new();
            // Until the observatory has stopped.
            while Arc::strong_count(&shared) > 1 {
                let read = |(index, bus_id): (u32, String)| {
                    let nvml = nvml.get_or_insert_with(Nvml::init).as_ref().ok()?;
                    let last =
                        || gpus.iter().find(|gpu| gpu.index == index).map_or(Gpu { index, ..Gpu::default() }, silent);
                    Some(read_card(nvml, index, bus_id).unwrap_or_else(last))
                };
                gpus = node_info.cards().into_iter().filter_map(read).collect();
                *shared.lock().unwrap_or_else(PoisonError::into_inner) = (Instant::now(), gpus.clone());
                std::thread::sleep(INTERVAL);
            }
        })?;
        Ok(Self { cards, cpu: Arc::new(Mutex::new((Instant::now(), host_counters().unwrap_or_default(), 0.0))) })
    }

    pub fn gpus(&self) -> Vec<Gpu> {
        let (read_at, gpus) = &*self.cards.lock().unwrap_or_else(PoisonError::into_inner);
        gpus.iter().map(if read_at.elapsed() > STALE_AFTER { silent } else { Gpu::clone }).collect()
    }

    pub fn host(&self) -> Option<Host> {
        let counters = host_counters()?;
        let available_bytes = available_memory_bytes().ok()?;
        let (since, before, cpu) = &mut *self.cpu.lock().unwrap_or_else(PoisonError::into_inner);
        if since.elapsed() > INTERVAL / 4 && counters.all_ticks > before.all_ticks {
            let busy = counters.busy_ticks.saturating_sub(before.busy_ticks);
            *cpu = (busy as f32 / (counters.all_ticks - before.all_ticks) as f32).min(1.0);
            *since = Instant::now();
            *before = counters;
        }
        Some(Host { cpu: *cpu, memory_bytes: counters.memory_bytes, available_bytes, oom_kills: counters.oom_kills })
    }
}

fn silent(gpu: &Gpu) -> Gpu {
    Gpu { index: gpu.index, uuid: gpu.uuid.clone(), name: gpu.name.clone(), ..Gpu::default() }
}

/// NVML numbers cards otherwise than CUDA does.
fn read_card(nvml: &Nvml, index: u32, bus_id: String) -> Option<Gpu> {
    let card = nvml.device_by_pci_bus_id(bus_id).ok()?;
    let memory = card.memory_info().ok();
    let errors = |kind| card.total_ecc_errors(kind, EccCounter::Volatile).ok();
    Some(Gpu {
        index,
        uuid: card.uuid().ok()?,
        name: card.name().ok()?,
        answers: true,
        used_bytes: memory.as_ref().map(|memory| memory.used),
        memory_bytes: memory.map(|memory| memory.total),
        utilization: card.utilization_rates().ok().map(|rates| rates.gpu as f32 / 100.0),
        watts: card.power_usage().ok().map(|milliwatts| milliwatts as f32 / 1000.0),
        celsius: card.temperature(TemperatureSensor::Gpu).ok(),
        corrected_errors: errors(MemoryError::Corrected),
        uncorrected_errors: errors(MemoryError::Uncorrected),
        pcie_replays: card.pcie_replay_counter().ok(),
    })
}
