use dsh_core::prelude::*;

struct Plain;

#[tool]
async fn undocumented() {}

/// Borrows its argument.
#[tool]
async fn borrowing(city: &str) -> String {
    city.to_owned()
}

/// Takes what the model can't write.
#[tool]
async fn unreadable(_place: Plain) {}

/// Returns what the model can't read.
#[tool]
async fn unwritable() -> Result<Plain> {
    Ok(Plain)
}

/// Has an option that doesn't exist.
#[tool(readonly)]
async fn misspelt() {}

/// Has a timeout with no unit.
#[tool(timeout = 5)]
async fn hasty() {}

/// Is generic.
#[tool]
async fn generic<T>(_value: T) {}

async fn unmarked(city: String) -> String {
    city
}

fn without_the_attribute(preset: Preset) {
    let _ = preset.tool(unmarked);
}

fn without_the_attribute_or_parameters(preset: Preset) {
    async fn time() {}
    let _ = preset.tool(time);
}

// A tool's mistake is told once, not again where the tool is used.
fn used(preset: Preset) {
    let _ = preset.tool(undocumented).tool(borrowing).tool(misspelt);
}

fn main() {}
