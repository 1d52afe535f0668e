// In MLflow's frame and in a notebook's, the page has no address of its own for a link to follow.
for (const link of document.querySelectorAll("a[href^='#']")) {
  link.onclick = (event) => {
    event.preventDefault();
    scrollTo(0, scrollY + document.getElementById(link.getAttribute("href").slice(1)).getBoundingClientRect().top);
  };
}

for (const box of document.querySelectorAll(".wide")) {
  const mark = () => box.parentElement.classList.toggle("cut", box.scrollWidth > box.clientWidth + 1);
  new ResizeObserver(mark).observe(box);
}

const samples = document.querySelector("#sample-scores");
if (samples) {
  const rows = [...samples.tBodies[0].rows], headings = [...samples.tHead.rows[0].cells];
  const names = new Intl.Collator("en", { numeric: true });
  document.querySelector("#find-sample").oninput = ({ target }) => {
    const wanted = target.value.trim().toLowerCase();
    for (const row of rows) row.hidden = !row.cells[0].textContent.toLowerCase().includes(wanted);
  };
  headings.forEach((heading, column) => heading.onclick = () => {
    const sign = heading.ariaSort === "ascending" ? -1 : 1;
    for (const other of headings) other.ariaSort = null;
    heading.ariaSort = sign > 0 ? "ascending" : "descending";
    const text = (row) => row.cells[column].textContent, score = (row) => parseFloat(text(row));
    rows.sort((a, b) => column
      ? isNaN(score(a)) - isNaN(score(b)) || sign * (score(a) - score(b))
      : sign * names.compare(text(a), text(b)));
    for (const row of rows) samples.tBodies[0].append(row);
  });
}
