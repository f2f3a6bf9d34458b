//! Draws conditions, computed fields, aggregates, joins and sorts, each in the pipeline's words and in SQL.

use std::collections::BTreeSet;

use fastrand::Rng;
use itertools::Itertools;
use serde_json::{Value, json};

use super::field::Field;
use super::field::Kind::*;

/// The pipeline's text, and the SQL.
pub type Pair = (String, String);

pub struct Dice {
    pub random: Rng,
    /// What has been drawn, in words.
    pub features: BTreeSet<String>,
    names: usize,
}

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self { random: Rng::with_seed(seed), features: BTreeSet::new(), names: 0 }
    }

    pub fn chance(&mut self, percent: u8) -> bool {
        self.random.u8(..100) < percent
    }

    pub fn note(&mut self, feature: impl Into<String>) {
        self.features.insert(feature.into());
    }

    pub fn name(&mut self, prefix: &str) -> String {
        self.names += 1;
        format!("{prefix}{}", self.names)
    }

    /// Each origin is as likely as any other, or the many columns would crowd out the rest.
    pub fn pick(&mut self, fields: &[Field], fits: impl Fn(&Field) -> bool) -> Option<Field> {
        let fitting = fields.iter().filter(|field| fits(field)).collect_vec();
        let origin = self.random.choice(fitting.iter().map(|field| field.origin).unique().collect_vec())?;
        self.random.choice(fitting.into_iter().filter(|field| field.origin == origin).collect_vec()).cloned()
    }

    /// A test that most values pass.
    pub fn test(&mut self, Field { name, sql, kind, .. }: &Field) -> Pair {
        let (cel, test) = match kind {
            _ if self.chance(20) => ("@ != null", "@ IS NOT NULL"),
            Id => ("@ != 1", "@ IS DISTINCT FROM 1"),
            Ids => ("size(@) > 0", "cardinality(@) > 0"),
            Integer => ("@ >= 1", "@ >= 1"),
            Decimal | Average => ("@ > decimal('0.1')", "@ > 0.1"),
            Text | Login => ("@ > 'b'", "@ > 'b'"),
            Time => ("@ > timestamp('2030-01-01T10:00:00.001001Z')", "@ > '2030-01-01T10:00:00.001001Z'"),
            Enum => ("@ >= 'mid'", "@ >= 'mid'"),
            Flag => ("@", "@"),
            Nested => ("@ != null", "@ IS NOT NULL"),
        };
        (cel.replace('@', name), format!("({})", test.replace('@', sql)))
    }

    /// A `where`, which may compare the row with its parent.
    pub fn filter(&mut self, columns: &[Field], parent: &[Field]) -> Option<Pair> {
        let own = self.pick(columns, |_| true)?;
        match self.pick(parent, |other| other.kind == own.kind && own.kind.is_ordered()) {
            Some(other) if self.chance(40) => {
                self.note("where on the parent");
                Some((format!("{} >= parent.{}", own.name, other.name), format!("{} >= {}", own.sql, other.sql)))
            }
            _ => Some(self.test(&own)),
        }
    }

    /// A computed field, and its expression.
    pub fn computed(&mut self, readable: &[Field]) -> Option<(Field, String)> {
        let from = self.pick(readable, |_| true)?;
        let ((cel, sql), kind) = match from.kind {
            Id => (("@ % 3", "@ % 3"), Id),
            Ids => (("size(@)", "cardinality(@)"), Id),
            Integer => (("@ * 2 - 1", "@::bigint * 2 - 1"), Integer),
            Decimal => (("@ * 3 + 1", "@ * 3 + 1"), Decimal),
            Text | Login => (("@.lower()", "fold(@)"), from.kind),
            Time if self.chance(50) => (("@.getDate()", "extract(day FROM @ AT TIME ZONE 'UTC')::int"), Id),
            Time => (("@ + duration('24h')", "@ + interval '24h'"), Time),
            _ => {
                let (cel, sql) = self.test(&from);
                return Some((Field::new(self.name("f"), sql, Flag, "a computed field"), cel));
            }
        };
        let field = Field::new(self.name("f"), format!("({})", sql.replace('@', &from.sql)), kind, "a computed field");
        Some((field, cel.replace('@', &from.name)))
    }

    /// A few aggregates, and the pipeline's `aggregates` for them.
    pub fn aggregates(&mut self, fields: &[Field]) -> (Vec<Field>, Value) {
        let (mut totals, mut spec) = (Vec::new(), json!({}));
        for _ in 0..self.random.u8(1..5) {
            let function = self.random.choice(["count", "sum", "avg", "min", "max", "countDistinct"]).unwrap();
            let of = self.pick(fields, |field| match function {
                "count" => false,
                "sum" | "avg" => matches!(field.kind, Integer | Decimal),
                _ => field.kind.is_ordered(),
            });
            let (text, sql, kind) = of.map_or(("count".to_owned(), "count(*)".to_owned(), Integer), |of| {
                self.note(format!("{function} of {:?}", of.kind));
                self.note(format!("an aggregate of {}", of.origin));
                let (sql, kind) = match function {
                    "avg" => ("average(avg(round(@, 60)), max(scale(@)))".to_owned(), Average),
                    "countDistinct" => ("count(DISTINCT @)".to_owned(), Integer),
                    _ => (format!("{function}(@)"), of.kind),
                };
                (format!("{function}({})", of.name), sql.replace('@', &of.sql), kind)
            });
            let (name, absent) = (self.name("f"), if text.starts_with("count") { "0" } else { "NULL" });
            spec[&name] = text.into();
            totals.push(Field { absent, ..Field::new(name, sql, kind, "an aggregate") });
        }
        (totals, spec)
    }

    /// An embed's `match` and `matchAny`, and their conditions. `None` if the two tables have nothing to join on.
    pub fn join(&mut self, own: &[Field], parent: &[Field]) -> Option<(Value, Vec<String>)> {
        let (mut spec, mut conditions, mut joined) = (json!({}), Vec::new(), None);
        let pairs = || own.iter().cartesian_product(parent);
        let is_any = |(a, b): &(&Field, &Field)| matches!((a.kind, b.kind), (Id, Ids) | (Ids, Id | Ids));
        if let Some((a, b)) = self.random.choice(pairs().filter(is_any).collect_vec()).filter(|_| self.chance(35)) {
            let (feature, condition) = match (a.kind, b.kind) {
                (Id, _) => ("the parent's array", format!("{} = ANY({})", a.sql, b.sql)),
                (_, Id) => ("the row's array", format!("{} = ANY({})", b.sql, a.sql)),
                _ => ("two arrays", format!("{} && {}", a.sql, b.sql)),
            };
            self.note(format!("matchAny on {feature}"));
            (spec["matchAny"], joined) = (json!({&a.name: b.name}), Some(&a.name));
            conditions.push(condition);
        }
        let fits = |(a, b): &(&Field, &Field)| a.kind == b.kind && a.kind.is_ordered() && joined != Some(&a.name);
        let (logins, others): (Vec<_>, Vec<_>) = pairs().filter(fits).partition(|(a, _)| a.kind == Login);
        let equal = if logins.is_empty() || self.chance(60) { others } else { logins };
        if let Some((a, b)) = self.random.choice(equal).filter(|_| joined.is_none() || self.chance(20)) {
            self.note(format!("match on {:?}", a.kind));
            self.note(format!("match on {}", a.origin));
            spec["match"] = json!({&a.name: b.name});
            conditions.push(format!("{} = {}", a.sql, b.sql));
        }
        (!conditions.is_empty()).then_some((spec, conditions))
    }

    /// The terms of a `sort`.
    pub fn sort(&mut self, fields: &[Field], is_limited: bool) -> Vec<Pair> {
        let picked =
            (0..self.random.u8(..3)).filter_map(|_| self.pick(fields, |it| it.kind.is_ordered())).collect_vec();
        let term = |field: Field| {
            self.note(format!("sort {} a limit on {}", if is_limited { "with" } else { "without" }, field.origin));
            let (term, sql) = match self.random.u8(..6) {
                0 => ("@ nulls last", "NULLS LAST"),
                1 => ("-@ nulls first", "DESC NULLS FIRST"),
                2 | 3 => ("@", "NULLS FIRST"),
                _ => ("-@", "DESC NULLS LAST"),
            };
            (term.replace('@', &field.name), format!("{} {sql}", field.sql))
        };
        picked.into_iter().unique_by(|field| field.name.clone()).map(term).collect()
    }
}
