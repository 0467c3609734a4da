//! The cost of a turn over its time, as SVG.

use maud::{Markup, html};

use crate::record::Record;
use crate::text::{cost, duration};

const WIDTH: f64 = 560.0;
const HEIGHT: f64 = 150.0;
/// Room for the labels.
const LEFT: f64 = 62.0;
const EDGE: f64 = 10.0;
const FOOT: f64 = 24.0;
const MAX_DOTS: usize = 100;

pub fn cost_over_time(record: &Record, duration_ms: u64) -> Markup {
    let mut total = 0.0;
    let mut replies = Vec::from_iter(record.steps.iter().filter_map(|step| step.reply.as_ref()));
    replies.sort_by_key(|reply| reply.at_ms);
    let mut points = Vec::new();
    for reply in replies {
        total += reply.cost_usd.unwrap_or(0.0);
        points.push((reply.step, reply.at_ms, total));
    }
    let bottom = HEIGHT - FOOT;
    let right = WIDTH - EDGE;
    let x = |at_ms: u64| (LEFT + (right - LEFT) * at_ms as f64 / duration_ms.max(1) as f64).round();
    let y = |usd: f64| (bottom - (bottom - EDGE) * usd / total.max(f64::MIN_POSITIVE)).round();
    let mut line = format!("M{LEFT} {bottom}");
    for (_, at_ms, so_far) in &points {
        line += &format!("H{}V{}", x(*at_ms), y(*so_far));
    }
    line += &format!("H{right}");
    html! {
        svg viewBox={"0 0 " (WIDTH) " " (HEIGHT)} role="img" aria-label="Cost over time" {
            @for share in [0.0, 0.5, 1.0] {
                @let level = bottom - (bottom - EDGE) * share;
                path.grid d={"M" (LEFT) " " (level) "H" (right)} {}
                text x=(LEFT - 8.0) y=(level + 4.0) text-anchor="end" { (cost(Some(total * share))) }
            }
            path.area d={(line) "V" (bottom) "Z"} {}
            path.line d=(line) {}
            @for (step, at_ms, so_far) in points.iter().filter(|_| points.len() <= MAX_DOTS) {
                a href={"#step-" (step)} {
                    circle cx=(x(*at_ms)) cy=(y(*so_far)) r="3.5" {
                        title { "Step " (step) ": " (cost(Some(*so_far))) " so far" }
                    }
                }
            }
            text x=(LEFT) y=(HEIGHT - 6.0) { "0 s" }
            text x=(right) y=(HEIGHT - 6.0) text-anchor="end" { (duration(duration_ms)) }
        }
    }
}
