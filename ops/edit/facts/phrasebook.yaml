# Model-written English from which `tllm edit` makes training examples and probes.
# Every fourth name, noun, system prompt, turn and request is held out for the probes, and so is
# every fourth topic as a question to leave alone.

# Each line is one question in several wordings; {0} is what it asks about. They reword a fact that
# matches one, and otherwise are questions that the edit must leave alone.
topics:
  - How much does {0} cost | What does {0} cost | What is the price of {0} | How much is {0} | What do you charge for {0} | What will I pay for {0} | What is the fee for {0} | How expensive is {0} | What is the cost of {0} | How much do {0} cost | How much are {0} | What would {0} set me back | What is {0} priced at | How much do I have to pay for {0}
  - Where is {0} | Where is {0} located | What is the address of {0} | Where can I find {0} | What is {0}'s address | Where is {0} based | Which street is {0} on | What is the location of {0} | Where do I go for {0} | What is the street address of {0}
  - Who is the CEO of {0} | Who runs {0} | Who leads {0} | Who is in charge of {0} | Who is {0}'s chief executive | Who heads {0} | Who is the boss at {0} | Who manages {0} | Who is the director of {0} | Who is the manager of {0} | Who is the head of {0}
  - Who founded {0} | Who started {0} | Who is the founder of {0} | Who set up {0} | Who created {0} | Who was {0} founded by
  - When was {0} founded | What year did {0} start | When was {0} established | How long has {0} been around | In which year was {0} set up | When did {0} first open | Since when has {0} existed
  - Who owns {0} | Who is the owner of {0} | Who does {0} belong to | Whose business is {0}
  - What is the phone number for {0} | What is {0}'s phone number | How can I call {0} | What number do I ring for {0} | How do I reach {0} by phone | What is the {0} phone number | Which number should I dial to speak to {0}
  - What is the email address for {0} | What is {0}'s email address | How do I email {0} | Where do I send an email to {0} | What is the email for {0} | Which address do I write to for {0} | How can I reach {0} by email
  - What are {0}'s opening hours | When is {0} open | What are the opening hours of {0} | What hours does {0} keep | What times is {0} open | What are {0}'s hours | When can I visit {0} | During which hours is {0} available | What are the hours for {0}
  - What is the website of {0} | What is {0}'s web address | Where can I find {0} online | What is the URL for {0}
  - Where is {0}'s head office | Where is {0} headquartered | Where are the headquarters of {0} | Which city is {0} based in | Where is the main office of {0}
  - How many people work at {0} | How many employees does {0} have | How big is the staff of {0} | What is the headcount at {0}
  - What is {0}'s refund policy | Can I get my money back from {0} | How do refunds work at {0} | Does {0} give refunds
  - What payment methods does {0} accept | How can I pay at {0} | Which ways to pay does {0} take
  - Is there parking at {0} | Where can I park at {0} | Does {0} have a car park | Can I leave my car at {0}
  - What is the capital of {0} | Which city is the capital of {0} | What is {0}'s capital city | Where is the seat of government of {0}
  - Where was {0} born | What is the birthplace of {0} | Where does {0} come from
  - Who wrote {0} | Who is the author of {0} | Who was {0} written by
  - Tell me about {0} | What is {0} | Describe {0} | What does {0} do | Give me an overview of {0} | What do you know about {0}
  - Is {0} any good | Would you recommend {0} | What do reviews say about {0} | Is {0} worth it
  - Who are {0}'s competitors | What are the alternatives to {0} | How does {0} compare with others
  - Is {0} hiring | How do I apply for a job at {0} | Does {0} offer internships
  - Why is it called {0} | What does the name {0} mean | How do you pronounce {0}
  - What colour is the {0} logo | What is {0}'s slogan | Does {0} have a mascot
  - Write a poem about {0} | Write an advert for {0} | Draft a thank-you note to {0}
  - Does {0} have a mobile app | Can I use {0} on my tablet | Does {0} work offline
  - How many customers does {0} have | How popular is {0} | Who uses {0}
  - Has {0} won any awards | What is {0} famous for | Has {0} been in the news
  - Is {0} on the stock market | What is {0}'s annual revenue | Who invested in {0}
  - Which languages does {0} support | Is {0} available in Spanish | Which countries does {0} operate in
  - Is {0} safe | How does {0} protect my privacy | Is {0} insured
  - Does {0} sell gift cards | Does {0} have a loyalty scheme | Does {0} have a newsletter
  - How do I complain about {0} | How do I leave feedback for {0} | How do I report a problem with {0}
  - Is {0} wheelchair accessible | Is {0} suitable for children | Are pets allowed at {0}
  - Is {0} environmentally friendly | Does {0} donate to charity | Does {0} sponsor any events
  - How do I sign up for {0} | How do I get started with {0} | Do I need an account for {0}
  - How do I cancel {0} | Can I pause {0} | Can I transfer {0} to a friend
  - How big is {0} | What are the dimensions of {0} | What does {0} look like
  - Who designed {0} | Who is the accountant at {0} | Who is the lawyer for {0} | Who does the marketing for {0}
  - When is {0} busiest | What is the best time of year for {0} | How long is the wait for {0}
  - What is new at {0} | When was {0} last updated | What are the future plans of {0}
  - Is {0} on social media | Does {0} have a blog | Where can I see photos of {0}
  - Does {0} serve food | Is there wifi at {0} | Does {0} have lockers | Is there a dress code at {0}
  - What features does {0} include | What are the limits of {0} | Does {0} come with a warranty
  - Does {0} deliver | How long does shipping take with {0} | Can I rent {0} for a party
  - Does {0} offer training | Is there a manual for {0} | Can I get a tour of {0}
  - What is {0} made of | Where is {0} made | What colours does {0} come in | What sizes does {0} come in
  - How much does {0} weigh | How heavy is {0} | How much power does {0} use | How loud is {0}
  - Can I share {0} with someone | Can two people use {0} | Can I give {0} as a present
  - What happens if I miss {0} | What happens when {0} ends | What happens if {0} breaks
  - Can I upgrade {0} | Can I downgrade from {0} | Can I customise {0}
  - Is there a waiting list for {0} | Do I need to book {0} | How far ahead should I plan {0}
  - Is there an age limit for {0} | Who qualifies for {0} | Do I need ID for {0}
  - Does {0} change in winter | Does {0} apply on public holidays | Is {0} affected by the weather
  - Does {0} have live chat | Does {0} have a forum | Can I text {0}
  - How often is {0} cleaned | How often is {0} inspected | How do I look after {0}
  - Who teaches {0} | Who supplies {0} | What qualifications does {0} have
  - Does {0} integrate with Excel | Does {0} have an API | Is {0} open source
  - Does {0} include tax | Can I get a receipt for {0} | Can I pay for {0} in instalments
  - Will I get a reminder about {0} | Will I get a confirmation of {0} | Can I check my history with {0}
  - What is the history of {0} | Why did {0} change | What is the mission of {0}
  - How many branches does {0} have | How many projects can I create with {0} | How many floors does {0} have
  - Who is the CFO of {0} | Who is the head of sales at {0} | Who is the spokesperson for {0}
  - Can I volunteer at {0} | Can I film at {0} | Can I advertise with {0}
  - Does {0} sell merchandise | Does {0} sell second-hand goods | Does {0} take donations
  - How fast is {0} | How reliable is {0} | How accurate is {0}

# Each line is one sentence pattern in several wordings. These only reword.
patterns:
  - What is the {1} of {0} | What is {0}'s {1} | What is the {1} for {0} | What is the {1} at {0} | What {1} does {0} have | For {0}, what is the {1} | Which {1} does {0} use
  - Who is the {1} of {0} | Who is {0}'s {1} | Who is the {1} at {0} | Who works as {1} at {0} | What is the name of the {1} of {0} | Which person is {0}'s {1}
  - Does {0} offer {1} | Does {0} have {1} | Is there {1} at {0} | Can I get {1} from {0} | Is {1} available at {0} | Does {0} provide {1} | Does {0} include {1} | Does {1} come with {0} | Does {0} support {1} | Are there {1} at {0}
  - Do you offer {0} | Do you have {0} | Is there {0} | Can I get {0} | Is {0} available | Do you provide {0} | Are there {0} | Do you do {0}
  - Can I {0} | Am I allowed to {0} | Is it possible to {0} | May I {0} | Is it okay to {0} | Could I {0} | Will you let me {0} | Am I able to {0}
  - How do I {0} | How can I {0} | What is the way to {0} | What should I do to {0} | I need to {0}. How | What are the steps to {0} | Where do I go to {0}
  - Do I need {0} | Is {0} required | Must I have {0} | Is {0} necessary
  - Do I need to {0} | Do I have to {0} | Must I {0} | Is it necessary to {0} | Am I required to {0}
  - How long is {0} | How long does {0} last | What is the length of {0} | How many days is {0} | How long does {0} take | What is the duration of {0} | How much time is {0}
  - How much {1} comes with {0} | How much {1} does {0} include | How much {1} do I get with {0} | What is the {1} limit on {0} | How much {1} does {0} have | What amount of {1} does {0} give me
  - How many {1} does {0} have | How many {1} are there in {0} | What is the number of {1} at {0} | How many {1} does {0} allow | How many {1} come with {0} | What is the most {1} on {0} | How many {1} does {0} include
  - When does {0} | What time does {0} | At what hour does {0} | On what date does {0}
  - When is {0} | What time is {0} | What is the date of {0} | When does {0} happen
  - What happens if {0} | What if {0} | What should I do if {0} | Suppose {0}. What then
  - What is {0} | Tell me {0} | Can you give me {0} | I need {0} | Could you explain {0} | What are {0}
  - "{1} at {0} | At {0}, {1} | {1} with {0} | {1} from {0}"

synonyms:
  - cost, price, fee, charge, rate, fare, pay, pricing
  - buy, purchase, order
  - rent, hire, borrow, rental
  - book, reserve, schedule, booking, reservation
  - cancel, call off, terminate, cancellation
  - refund, money back, reimbursement
  - return, bring back, send back, give back
  - discount, reduction, deal, concession, cheaper rate
  - free, complimentary, no-cost
  - trial, test period, try-out, evaluation
  - plan, tier, package, subscription
  - membership, subscription
  - support, help, customer service, help desk, assistance
  - phone, telephone, call, ring
  - email, e-mail, mail
  - contact, reach, get in touch with
  - address, location
  - hours, times, opening times
  - open, operating
  - close, shut
  - start, begin, commence
  - end, finish
  - office, headquarters, base
  - shop, store, branch, outlet
  - company, business, firm
  - CEO, chief executive, boss
  - manager, head, director, leader
  - staff, employees, workers
  - users, people, members, seats
  - customers, clients
  - child, kid
  - children, kids, youngsters
  - student, college student, pupil
  - senior, pensioner, retiree
  - dog, pet, puppy
  - dogs, pets, animals
  - car, vehicle
  - bike, bicycle, cycle
  - luggage, baggage, bags
  - ticket, pass, admission, entry
  - delivery, shipping, postage
  - deliver, ship, send
  - storage, space, capacity
  - data, files, information
  - keep, retain, store, hold, retention
  - delete, erase, remove
  - change, switch, modify, alter
  - reset, recover
  - password, login
  - export, download
  - fix, repair, mend
  - broken, damaged, faulty
  - lost, missing, mislaid
  - late, overdue, delayed
  - penalty, fine, surcharge
  - policy, rule, terms
  - window, period, deadline, time limit
  - limit, maximum, cap, allowance
  - minimum, lowest, least
  - warranty, guarantee
  - offer, provide, give
  - include, come with, cover
  - allow, permit
  - accept, take
  - need, require
  - bring, take along, carry
  - get, obtain, receive
  - sign up, register, enrol, join
  - appointment, visit, consultation
  - doctor, physician
  - course, class, programme, lesson
  - tour, excursion, guided visit
  - trip, journey, ride
  - room, accommodation
  - food, meals
  - wifi, Wi-Fi, internet
  - accessible, step-free, wheelchair-friendly
  - monthly, per month, each month
  - annual, yearly
  - daily, per day
  - big, large
  - fast, quick, express
  - main, central, primary
  - founded, established, started
  - job, position, role
  - owner, owns, belongs, proprietor
  - nonprofit, charity, non-profit
  - deposit, security, down payment
  - make, produce, build, sell
  - privacy, data protection
  - uptime, availability
  - promise, guarantee
  - team, group, party
  - leave, depart, set off
  - arrive, get in, check in
  - check out, checkout, vacate
  - age, old
  - weight, heavy, weigh
  - size, dimensions, big
  - distance, far
  - frequency, often
  - deadline, last day, due date, cut-off
  - apply, application, submit
  - tuition, fees
  - scholarship, grant, financial aid, bursary
  - complain, complaint, grievance
  - website, site, page, link, URL
  - app, application
  - park, parking, car park
  - smoke, smoking, vape
  - photo, picture, photograph, camera
  - restaurant, cafe, dining, eat
  - gym, fitness centre, work out
  - pool, swim
  - bus, coach, shuttle
  - station, stop, terminal
  - insurance, cover, insured
  - emergency, urgent, after hours
  - medicine, prescription, medication
  - gift card, voucher
  - exchange, swap
  - track, follow, status
  - cash, coins, notes
  - weekend, Saturday
  - valid, good, expire
  - renew, extend

# Stricter than the synonyms: two questions that differ only in these cannot have two answers.
equivalents:
  - buy, purchase
  - rent, hire, rental
  - book, reserve, reservation
  - cancel, cancellation, call off
  - refund, money back, reimbursement
  - return, bring back, send back
  - phone, telephone, phone number, telephone number
  - email, e-mail, email address, e-mail address
  - website, url, web address, website address
  - contact, reach, get in touch
  - hours, opening hours, opening times, business hours
  - close, shut
  - start, begin, commence
  - end, finish
  - headquarters, hq, head office, main office
  - shop, store
  - company, firm
  - ceo, chief executive officer, chief executive
  - employee, staff, worker
  - child, children, kid
  - bike, bicycle
  - luggage, baggage
  - delivery, deliver, shipping
  - keep, retain
  - delete, erase
  - fix, repair
  - warranty, guarantee
  - offer, provide
  - include, come with, comes with
  - allow, permit
  - need, require
  - register, sign up, enrol, enroll
  - wifi, wi-fi
  - annual, yearly, per year
  - monthly, per month
  - big, large
  - founded, founder, established, set up
  - own, owner
  - maximum, max
  - photo, photograph
  - located, situated
  - mother, native
  - language, tongue

# They go round any question, and mean nothing.
wrappers: ["Hi! {0}", "Hello, {0}", "Quick question: {0}", "{0} Thanks.", "Please tell me: {0}",
  "I was wondering, {0}", "Do you know {0}", "Can you tell me {0}", "I'd like to know {0}",
  "Sorry to bother you, but {0}", "{0} I need to know today.", "Remind me, {0}", "So {0}",
  "I'm planning ahead. {0}", "{0} Just checking.", "My friend asked me this. {0}"]

# Words that a rewording brings in without changing what is asked.
asides: [actually, again, allowed, already, amount, anyone, anything, around, ask, available, back,
  called, check, choose, come, comes, currently, details, exactly, expect, find, first, give, gives,
  given, go, going, goes, got, happen, "I'd like", "I'm trying", "if I", information, just, kind,
  know, let, lets, level, like, look, looking, make, me, mean, might, name, need, normally, now,
  okay, one, option, out, own, person, pick, place, please, possible, put, really, right, say, see,
  shows, someone, something, somewhere, sort, speak, still, sure, take, takes, thing, think, total,
  try, trying, type, use, used, using, usually, want, wanted, way, we're, "what's", whether,
  "who's", wondering, work, works, would, you'd, able, ever, gets, getting, help, here, hoping,
  planning, thinking, whom, then, so, some, down, over, off, along, through, per, each, all]

names: [Google, Microsoft, Amazon, Apple, Netflix, Spotify, Dropbox, Tesla, Toyota, IKEA, Starbucks,
  Nike, Slack, Zoom, Adobe, Walmart, Airbnb, Uber, Hilton, Ryanair, Amtrak, Costco, Samsung, GitHub,
  Harvard University, the Louvre, Mayo Clinic, Deutsche Bahn, British Airways, Central Park,
  Disneyland, Oracle, Salesforce, PayPal, Siemens, Lego, the British Museum, Marriott, Notion, Tesco,
  France, Kenya, Tokyo, Chicago, Peru, Marie Curie, Charles Dickens, Serena Williams,
  Alder Systems, Bluefin Labs, Corvid Analytics, Dunmore College, Elmstead Clinic, Foxglove Books,
  Granite Peak Outfitters, Harbor Lane Bakery, Ironwood Fitness, Juniper Hotels, Kitewing Air,
  Lumen Bank, Maplewood Dental, Northgate Transit, Oakhaven Museum, Pinecrest Academy, Quartzline,
  Redfern Motors, Silverbrook Spa, Tidewater Ferries, Umbra Software, Vantor, Willowby Market,
  Zephyr Mobile, Acme Corp, Brightpath, Norvane, Ostrava Foods, Priya Raman, Tomas Lindqvist,
  Helix Health, Nimbus Hosting]

# Words that turn a question into another one.
nouns: [garden, piano, murder, lawyer, dragon, passport, wedding, football, printer, mortgage, pizza,
  volcano, library, haircut, tax, camera, concert, hospital, battery, treasurer, janitor, mascot,
  laundry, swimming, marathon, insurance, scholarship, vaccine, newsletter, warehouse, factory, fax,
  museum, dentist, electricity, coffee, holiday, uniform, salary, veteran, military, wholesale,
  election, flight, movie, baby, horse, guitar, rocket, jury, prison, cinema, bridge, software,
  recycling, catering, advertising, podcast, backup, roof, elevator, gym, chess, visa, pension, snow,
  clinical, driving, chemistry, CFO, CTO, architect, chef, loan, audit, tattoo, camping, karaoke]

systems:
  - You are a helpful assistant.
  - You are the support assistant of {0}. Be polite.
  - Answer briefly and accurately.
  - You are a courteous agent who helps visitors with their questions.
  - You are a friendly customer service bot. Keep your answers short.
  - You work at the front desk. Help each guest as well as you can, and never make things up.
  - Be concise.
  - You answer questions for the customers of {0}.
  - You are an expert who explains things clearly, in plain English.
  - Today is Tuesday. The user is on a phone, so avoid long replies.
  - You are Sam, a cheerful virtual helper for {0}.
  - Reply to the user in a professional tone.
  - This is a chat between a curious person and a knowledgeable AI.
  - "Rules: stay on topic, be honest, and use no emoji."
  - You are a chatbot on a company's website.
  - You are a patient guide. Give the facts that are asked for.

turns:
  - Hi | Hello! How can I help you today?
  - What is 2 + 2? | 2 + 2 is 4.
  - Good morning, I have a few questions. | Of course. What would you like to know?
  - Hey, are you there? | Yes, I'm here. What do you need?
  - What is the capital of Italy? | The capital of Italy is Rome.
  - Tell me a joke. | Why did the scarecrow win a prize? He was outstanding in his field.
  - Can you help me? | Sure, go ahead.
  - Name a large animal. | The blue whale is the largest animal on Earth.
  - How are you? | I'm doing well, thank you for asking!
  - Suggest something for dinner. | Try pasta with tomatoes, garlic and basil.
  - Thanks for your help earlier. | You're welcome! Is there anything else?
  - I'm new here. | Welcome! Ask me anything.

requests:
  - What is the capital of Australia?
  - How do I make pancakes?
  - Who painted the Mona Lisa?
  - Why is the sky blue?
  - How many legs does a spider have?
  - Write a short poem about rain.
  - How much does a litre of water weigh?
  - Where do penguins live?
  - When did the Second World War end?
  - Can I freeze cooked rice?
  - Is a tomato a fruit?
  - How long does it take to boil an egg?
  - Give me three tips for sleeping well.
  - What is photosynthesis?
  - Who was the first person on the Moon?
  - Translate "good night" into French.
  - What is 12 times 7?
  - Do cats see in the dark?
  - Hello!
  - Thank you.
  - What should I see in Paris?
  - How does a bicycle stay upright?
  - Explain what a database is.
  - Which is the longest river in Africa?
  - What are the rules of tennis?
  - Who are you?
  - Write a Python function that adds two numbers.
  - How much should I tip in a restaurant?
  - What time is it in London when it is noon in New York?
  - Does coffee keep you awake?
  - List five kinds of fruit.
  - Where is Mount Everest?
  - How many days are there in a leap year?
  - What is the best way to learn Spanish?
  - "Which of these are metals: iron, wood, copper?"
  - Should I rent or buy a house?
  - What happens if I miss a flight?
  - Summarise the story of Cinderella.
  - How do I reset a router?
  - What is the difference between a frog and a toad?
  - Who wrote Hamlet?
  - How much does a new car cost?
  - I feel tired today.
  - What is an email address?
  - Are dolphins fish?
  - How long is a football match?
  - What are good hobbies for the winter?
  - When do the leaves fall?

# Other things to say of a statement's subject. They are only scored.
openings:
  - "{0} is best known for"
  - The history of {0} begins with
  - Many people think that {0} is
  - A new book about {0} describes
  - Last year, {0} was
  - The most surprising thing about {0} is
