//! Applies `CUDA_VISIBLE_DEVICES`, with which schedulers confine a job to some NVIDIA cards.
//! Vulkan and DirectX ignore the variable.

use crate::{Error, Result};

pub(super) const VISIBLE_DEVICES_VARIABLE: &str = "CUDA_VISIBLE_DEVICES";

/// An NVIDIA card. Cards sort in PCI order.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Card {
    bus_id: Option<String>,
    name: String,
    uuid: Option<String>,
}

impl Card {
    /// Reads the UUID from the Linux driver, if it is available.
    pub fn new(name: &str, bus_id: Option<&str>) -> Self {
        let read_uuid = |bus_id| {
            let path = format!("/proc/driver/nvidia/gpus/{bus_id}/information");
            let text = std::fs::read_to_string(path).ok()?;
            text.lines().find_map(|line| Some(line.strip_prefix("GPU UUID:")?.trim().to_owned()))
        };
        Self {
            bus_id: bus_id.map(str::to_owned),
            name: name.into(),
            uuid: bus_id.and_then(read_uuid),
        }
    }
}

/// The bus ids of the cards that `setting` lists. As in CUDA, the list ends at its first invalid
/// entry. Fails if an entry cannot be matched to a card with certainty.
pub(super) fn find_visible_cards(
    mut cards: Vec<Card>,
    setting: &str,
    is_pci_order: bool,
) -> Result<Vec<Option<String>>> {
    cards.sort();
    // A card can be listed once for each graphics API.
    cards.dedup_by(|a, b| a.bus_id.is_some() && a.bus_id == b.bus_id);
    let make_error = |reason: &str| {
        Error::Device(format!("cannot apply {VISIBLE_DEVICES_VARIABLE}={setting}: {reason}").into())
    };
    let mut bus_ids = Vec::new();
    for entry in setting.split(',').map(str::trim).take_while(|_| !cards.is_empty()) {
        let card = if let Ok(index) = entry.parse::<usize>() {
            // By default CUDA numbers the fastest card first, and equal cards in PCI order.
            if !is_pci_order && cards.iter().any(|card| card.name != cards[0].name) {
                return Err(make_error(
                    "the cards are of different models; set CUDA_DEVICE_ORDER=PCI_BUS_ID",
                ));
            }
            cards.get(index)
        } else if entry.starts_with("MIG-") {
            return Err(make_error("a MIG instance does not support Vulkan"));
        } else if entry.starts_with("GPU-") {
            let has_uuid =
                |card: &&Card| card.uuid.as_ref().is_some_and(|it| it.starts_with(entry));
            let error = || make_error("the driver reports no card with that UUID; use an index");
            Some(cards.iter().find(has_uuid).ok_or_else(error)?)
        } else {
            None
        };
        match card {
            Some(Card { bus_id: None, .. }) if cards.len() > 1 => {
                return Err(make_error("the driver does not report the cards' PCI addresses"));
            }
            Some(card) => bus_ids.push(card.bus_id.clone()),
            None => break,
        }
    }
    Ok(bus_ids)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The buses of the visible cards, when the driver lists the cards in reverse PCI order.
    fn find_buses(names: &[&str], setting: &str, is_pci_order: bool) -> Result<Vec<String>> {
        let cards = names.iter().enumerate().rev().map(|(bus, name)| Card {
            bus_id: Some(bus.to_string()),
            name: name.to_string(),
            uuid: Some(format!("GPU-{bus}abc")),
        });
        let bus_ids = find_visible_cards(cards.collect(), setting, is_pci_order)?;
        Ok(bus_ids.into_iter().flatten().collect())
    }

    #[test]
    fn indices_and_uuid_prefixes_select_cards() {
        for (setting, expected) in [
            ("2, 0", &["2", "0"][..]),
            ("GPU-1a", &["1"]),
            ("1,-1,0", &["1"]),
            ("7,0", &[]),
            ("", &[]),
            ("NoDevFiles", &[]),
        ] {
            assert_eq!(find_buses(&["H100"; 3], setting, false).unwrap(), expected, "{setting}");
        }
        assert_eq!(find_buses(&["T4", "H100"], "1", true).unwrap(), ["1"]);
        assert!(find_buses(&[], "MIG-1", false).unwrap().is_empty());
    }

    #[test]
    fn ambiguous_settings_are_rejected_with_the_reason() {
        for (setting, reason) in [("0", "CUDA_DEVICE_ORDER"), ("MIG-1", "MIG"), ("GPU-9", "UUID")] {
            let message = find_buses(&["T4", "H100"], setting, false).unwrap_err().to_string();
            assert!(message.contains(reason), "{message}");
        }
    }
}
